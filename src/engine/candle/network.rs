//! One trait for all of candle's models, which have no trait in common.
//!
//! A candle model keeps its KV cache in private fields, and cannot remove tokens from it. Most
//! models can still go back to a position, because a clone shares the weights and keeps the cache as
//! it was. The others can only empty their cache.

use candle_core::{Result, Tensor};

/// A model together with its KV cache.
pub trait Network {
    /// Adds `tokens`, a row for each sequence, to the cache at `position`. Returns the logits of each
    /// sequence's last token.
    fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor>;

    /// Returns a copy that shares the weights, and whose cached tokens stay as they are now. The
    /// result is `None` for a model that can only be reset.
    fn snapshot(&self) -> Option<Box<dyn Network>>;

    /// Empties the cache of a model that has no snapshots. It does nothing to the other models,
    /// which are emptied by going back to a snapshot from before their first token.
    fn reset(&mut self);

    /// Returns a copy that shares the weights but has a cache of its own. candle does not report the
    /// size of a cache, so the caller drops the copy and counts the bytes that the allocator frees.
    ///
    /// This is needed only for a model whose cache stays allocated when it is reset. The result is
    /// `None` for the other models, whose caches are measured by what emptying them frees.
    fn copy_for_measuring(&self) -> Option<Box<dyn Network>>;
}

/// The `forward` method of a model of type `M`.
type Forward<M> = fn(&mut M, &Tensor, usize) -> Result<Tensor>;

/// Wraps a model whose clones keep their caches as they were.
pub fn with_snapshots<M: Clone + 'static>(model: M, forward: Forward<M>) -> Box<dyn Network> {
    Box::new(Adapter { model, forward, reset: None, clone: Some(M::clone) })
}

/// Wraps a model that can only empty its cache, by `reset`.
pub fn with_reset<M: 'static>(
    model: M,
    forward: Forward<M>,
    reset: fn(&mut M),
) -> Box<dyn Network> {
    Box::new(Adapter { model, forward, reset: Some(reset), clone: None })
}

/// Wraps a model that can only empty its cache, by `reset`, and whose cache then stays allocated.
pub fn with_preallocated_cache<M: Clone + 'static>(
    model: M,
    forward: Forward<M>,
    reset: fn(&mut M),
) -> Box<dyn Network> {
    Box::new(Adapter { model, forward, reset: Some(reset), clone: Some(M::clone) })
}

/// Implements [`Network`] for a model of any type, given pointers to the model's methods.
struct Adapter<M> {
    model: M,
    forward: Forward<M>,
    /// Only a model without snapshots has this.
    reset: Option<fn(&mut M)>,
    clone: Option<fn(&M) -> M>,
}

impl<M: 'static> Adapter<M> {
    fn has_snapshots(&self) -> bool {
        self.reset.is_none()
    }

    fn try_clone(&self) -> Option<Box<dyn Network>> {
        let clone = self.clone?;
        Some(Box::new(Self { model: clone(&self.model), ..*self }))
    }
}

impl<M: 'static> Network for Adapter<M> {
    fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor> {
        (self.forward)(&mut self.model, tokens, position)
    }

    fn snapshot(&self) -> Option<Box<dyn Network>> {
        if self.has_snapshots() { self.try_clone() } else { None }
    }

    fn reset(&mut self) {
        if let Some(reset) = self.reset {
            reset(&mut self.model);
        }
    }

    fn copy_for_measuring(&self) -> Option<Box<dyn Network>> {
        if self.has_snapshots() { None } else { self.try_clone() }
    }
}
