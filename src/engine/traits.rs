//! What every engine implements: a [`Loader`] opens an [`Engine`], which computes tokens.

use super::observer::Observer;
use crate::error::{Error, Result};
use crate::native::backend::Device;
use crate::native::vocabulary::Vocabulary;
use crate::record::{Drafting, Effective, LoadSettings, Memory, Settings, Speculation, Test};
use crate::units::{Bytes, Sha256, Tokens};

/// A loaded model with a KV cache. With `-np`, the cache holds several sequences, and all of them
/// have the same length.
///
/// To feed tokens is to run the model on them and add them to the cache. A GPU does that in the
/// background, so the methods that feed only queue the work, and `synchronize` waits for it.
pub trait Engine {
    /// Returns the settings that the engine really uses, which can differ from those asked for.
    fn effective(&self) -> &Effective;

    fn capabilities(&self) -> Capabilities;

    fn tokenize(&self, text: &str) -> Result<Vec<u32>>;

    /// Feeds every sequence the same number of tokens. `tokens` holds all tokens of the first
    /// sequence, then all of the second, and so on. If the engine refuses them as
    /// [`Error::Unsupported`], the cache is unchanged.
    fn feed(&mut self, tokens: &[u32]) -> Result<()>;

    /// Waits until the queued work is done.
    fn synchronize(&mut self) -> Result<()>;

    /// Returns how many tokens the cache holds for each sequence.
    fn position(&self) -> Result<Tokens>;

    /// Returns the logits of the last token that was fed.
    fn logits(&mut self) -> Result<&[f32]>;

    /// Empties the cache, and forgets the position that `mark` saved.
    fn clear(&mut self) -> Result<()>;

    /// Saves the current position as the one that `rewind` goes back to.
    fn mark(&mut self) -> Result<()>;

    /// Takes the cache back to the position that `mark` saved. An engine that cannot do so for this
    /// model empties the cache, so callers check `position` afterwards.
    fn rewind(&mut self) -> Result<()>;

    /// Replaces the cache with one of `depth` tokens, without computing them all. Only the `seed`
    /// tokens are computed, and their cache entries are repeated to fill the rest.
    fn fill_fast(&mut self, _seed: &[u32], _depth: Tokens) -> Result<()> {
        Err(Error::Unsupported("this engine has no fast fill; use --fill auto".into()))
    }

    /// An engine whose fast fill is [`FastFill::ToBeChecked`] has this and the next two methods.
    fn copy_cache(&mut self) -> Result<CacheCopy> {
        Err(lacks("copies of its cache"))
    }

    /// Replaces every sequence in the cache with a copy.
    fn restore_cache(&mut self, _copy: &CacheCopy) -> Result<()> {
        Err(lacks("copies of its cache"))
    }

    /// A hash of all that could decide how a fast fill affects the rates: the model, the engine's
    /// build, the devices with their drivers, and the settings of the cache.
    fn identity(&self) -> Sha256 {
        Sha256::of("")
    }

    /// Returns the memory that is allocated now, or `None` if the engine cannot tell. To find out,
    /// an engine may rewind or empty its cache.
    fn memory(&mut self) -> Result<Option<Memory>>;

    /// Feeds the same prompt to every sequence, and keeps each sequence's last logits.
    fn feed_prompt(&mut self, tokens: &[u32]) -> Result<()> {
        self.feed(&tokens.repeat(self.capabilities().sequences as usize))
    }

    /// Feeds one token to each sequence. `None` stands for a sequence that has ended. An engine that
    /// cannot leave a sequence out of a batch feeds it token 0 as padding.
    fn step(&mut self, tokens: &[Option<u32>]) -> Result<()> {
        let padded: Vec<u32> = tokens.iter().map(|token| token.unwrap_or(0)).collect();
        self.feed(&padded)
    }

    /// Returns one of several rows of logits. After `feed_prompt` or `step`, `index` is the number
    /// of a sequence. After [`Speculative::feed_draft`], it is an index into the tokens just fed.
    fn logits_at(&mut self, _index: usize) -> Result<&[f32]> {
        Err(lacks("logits for each sequence"))
    }

    /// Feeds `tokens` to a single sequence, and calls `on_logits` with the logits of each token of
    /// `tokens[first_scored..]`, in order.
    fn score(
        &mut self,
        tokens: &[u32],
        first_scored: usize,
        on_logits: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        // `feed` keeps only the last token's logits, so each scored token must end a call.
        let (prompt, rest) = tokens.split_at(first_scored + 1);
        self.feed(prompt)?;
        on_logits(self.logits()?)?;
        for &token in rest {
            self.feed(&[token])?;
            on_logits(self.logits()?)?;
        }
        Ok(())
    }

    /// Returns this engine's methods for speculative decoding, if it has them.
    fn speculative(&mut self) -> Option<&mut dyn Speculative> {
        None
    }
}

/// An engine for speculative decoding. It has one sequence, and can remove rejected draft tokens
/// from the end of its cache.
pub trait Speculative: Engine {
    /// Prepares for a rollback. The next `truncate` must keep at least the tokens now in the cache.
    fn checkpoint(&mut self) -> Result<()>;

    /// Feeds `tokens`, which are the last sampled token followed by the draft, and keeps the logits
    /// of every one of them.
    fn feed_draft(&mut self, tokens: &[u32]) -> Result<()>;

    /// Removes all but the first `length` tokens from the cache.
    fn truncate(&mut self, length: Tokens) -> Result<()>;

    /// Returns the tokens that the model's multi-token prediction (MTP) heads expect after `last`,
    /// a token that has been sampled but not yet fed.
    fn draft_with_mtp(&mut self, last: u32) -> Result<Vec<u32>>;
}

/// What a caller must know about an open engine to choose the tokens that it feeds.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The number of parallel sequences (`-np`).
    pub sequences: u32,
    /// The number of tokens in the vocabulary.
    pub vocabulary: u32,
    /// The beginning-of-sequence (BOS) token, if the model wants one.
    pub first_token: Option<u32>,
    pub fast_fill: FastFill,
}

/// Whether a fast fill gives the same rates as a cache whose tokens were all computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastFill {
    /// The engine has no fast fill for this model.
    Absent,
    /// Fast fill is known to give the same rates for this kind of model and device.
    Sound,
    /// The rates of the two kinds of fill must be compared on this device before fast fill is chosen.
    ToBeChecked,
}

/// A copy of the first sequence in an engine's cache, in a form that only that engine can read.
pub struct CacheCopy {
    pub position: Tokens,
    pub bytes: Vec<u8>,
}

/// An engine together with the observer that times its kernels.
pub type Observed = (Box<dyn Engine>, Box<dyn Observer>);

/// Opens engines on one model. Where possible, those engines share one copy of the weights.
///
/// In every method, `capacity` is the context size in tokens for each sequence.
pub trait Loader {
    /// Fails if this engine cannot run the model, whatever the settings.
    fn check(&mut self) -> Result<()>;

    /// Fails if the model's files have changed since they were hashed.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the settings to load the weights with. They are `settings.load`, unless that asks the
    /// engine to choose which layers go to which device (`-fitt`).
    fn place(&mut self, settings: &Settings, _capacity: Tokens) -> Result<LoadSettings> {
        Ok(settings.load.clone())
    }

    /// Fails if the test cannot run with these settings. Otherwise it returns the memory that the
    /// test will use, or `None` if the engine cannot tell without allocating that memory.
    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>>;

    /// Describes the CPU, and those of these GPUs that the engine knows.
    fn devices(&mut self, _gpus: &[String]) -> Vec<Device> {
        vec![Device::cpu()]
    }

    /// Returns a lower bound on the test's main memory, for when `forecast` gives `None`.
    fn least_memory(&mut self, _settings: &Settings, _test: Test) -> Result<Bytes> {
        Ok(Bytes::ZERO)
    }

    /// Loads the weights if necessary, and creates an engine with an empty cache.
    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>>;

    /// Opens an engine whose kernels can be timed one by one, for `profile`.
    fn open_observed(&mut self, _settings: &Settings, _capacity: Tokens) -> Result<Observed> {
        Err(lacks("kernels to observe"))
    }

    /// Returns the model's tokenizer, without loading the weights.
    fn vocabulary(&mut self) -> Result<Vocabulary> {
        Err(lacks("vocabulary"))
    }

    /// Fails if this engine or this model cannot do the given kind of speculative decoding.
    fn check_speculation(&mut self, mode: Speculation) -> Result<()> {
        match mode {
            Speculation::None => Ok(()),
            _ => Err(Error::Unsupported(format!("--speculate {mode} needs -e llama"))),
        }
    }

    /// Opens an engine that can verify drafts, and roll back the tokens that it rejects.
    fn open_speculative(
        &mut self,
        _settings: &Settings,
        _capacity: Tokens,
        _drafting: Drafting,
    ) -> Result<Box<dyn Speculative>> {
        Err(lacks("speculation"))
    }
}

fn lacks(feature: &str) -> Error {
    Error::Unsupported(format!("this engine has no {feature}"))
}
