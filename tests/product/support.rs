//! Helpers for all tests: a temporary folder in which to run llm-dyno, and ways to check the
//! result.

use std::path::{Path, PathBuf};
use std::process::Command;

use llm_dyno::internals::{Engine, loader};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Model, Settings, Source, Store};
use serde_json::Value;

use crate::tiny;

/// A temporary folder that is llm-dyno's working folder, and holds all its caches.
pub struct Sandbox {
    folder: tempfile::TempDir,
    /// Environment variables for the commands that run here. A later entry overrides an earlier
    /// one.
    pub variables: Vec<(&'static str, String)>,
}

/// The exit code and output of a finished command. `code` is `None` if a signal ended it.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    /// Asserts that the command exited with 2, printed no results, and said all these words on
    /// stderr.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        let ran = self.exits(2);
        assert!(
            ran.stdout.is_empty() && words.iter().all(|word| ran.stderr.contains(word)),
            "{words:?}: {ran:?}"
        );
        ran
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Parses stdout as a JSON array of rows, and returns one field of every row.
    pub fn column(&self, field: &str) -> Vec<Value> {
        self.json().as_array().unwrap().iter().map(|row| row[field].clone()).collect()
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    /// Lists every file below a folder, including hidden ones, sorted by name.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries =
            walkdir::WalkDir::new(self.path(folder)).sort_by_file_name().into_iter().flatten();
        entries
            .filter(|entry| !entry.file_type().is_dir())
            .map(walkdir::DirEntry::into_path)
            .collect()
    }

    /// Builds an llm-dyno command that ignores the user's caches and hub settings. It is offline,
    /// unless `variables` point it to a mock hub.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_llm-dyno"));
        command.args(words.split_whitespace()).current_dir(self.folder.path());
        if self.would_take_a_gpu(words) {
            command.args(["-dev", "none"]);
        }
        let hub_settings =
            ["HF_", "HUGGINGFACE_", "LLAMA_CACHE", "LLAMA_ARG_OFFLINE", "MODEL_ENDPOINT"];
        for (name, _) in std::env::vars() {
            if hub_settings.iter().any(|start| name.starts_with(start)) {
                command.env_remove(name);
            }
        }
        command
            .env("DYNO_CACHE", self.path("cache"))
            .env("HF_HOME", self.path("hf"))
            .env("OLLAMA_MODELS", self.path("ollama"));
        command.env_remove("DYNO_LLAMA_CPP");
        command.env("HF_HUB_OFFLINE", "1").env("NO_PROXY", "*").envs(self.variables.clone());
        command
    }

    /// Whether a command would run on a GPU, although its test has named neither a device nor a driver.
    fn would_take_a_gpu(&self, words: &str) -> bool {
        let words = Vec::from_iter(words.split_whitespace());
        let has_any = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
        let measuring = ["bench", "bisect", "compare", "memory", "profile", "run", "tune"];
        HAS_GPU_BACKEND
            && words.first().is_some_and(|first| measuring.contains(first))
            && has_any(&["-m", "-hf"])
            && !has_any(&["-dev", "--rpc"])
            && self.variables.iter().all(|(name, _)| *name != "VK_DRIVER_FILES")
    }

    pub fn run(&self, words: &str) -> Ran {
        self.command(words).output().unwrap().into()
    }

    /// Makes a synthetic model from a config: a GGUF if `name` ends in `.gguf`, or else a folder of
    /// safetensors.
    pub fn synth_from(&self, config: &Value, quant: &str, name: &str) {
        self.write("config.json", config.to_string());
        let format = if name.ends_with(".gguf") { "gguf" } else { "safetensors" };
        self.run(&format!("synth config.json --quant {quant} --format {format} --out {name}"))
            .exits(0);
    }

    /// Makes a synthetic model from one of the configs in `tiny.rs`.
    pub fn synth(&self, family: &str, quant: &str, name: &str) {
        self.synth_from(&tiny::config(family), quant, name);
    }

    /// Makes a sandbox that holds a tiny llama as `m.gguf`.
    pub fn with_model() -> Self {
        let sandbox = Self::new();
        sandbox.synth("llama", "Q8_0", "m.gguf");
        sandbox
    }

    pub fn model(&self, name: &str) -> Model {
        Store::default().get(&Source::Path(self.path(name))).unwrap()
    }

    /// Loads a model in this process, with a context of `capacity` tokens.
    pub fn engine(&self, name: &str, settings: &Settings, capacity: u32) -> Box<dyn Engine> {
        loader(&self.model(name), settings.engine).open(settings, Tokens(capacity)).unwrap()
    }
}

/// The tests describe the CPU, so in a build with a GPU back end they must ask for it.
const HAS_GPU_BACKEND: bool = cfg!(any(
    feature = "cuda",
    feature = "rocm",
    feature = "vulkan",
    all(target_os = "macos", target_arch = "aarch64")
));

/// The default settings on the CPU, with one thread, since several tests run at once.
pub fn settings(engine: EngineKind) -> Settings {
    llm_dyno::internals::set_thread_variables(1);
    let mut settings = Settings { n_threads: 1, ..Settings::new(engine) };
    if HAS_GPU_BACKEND {
        settings.load.devices = Some(Vec::new());
    }
    settings
}

/// Makes a fixed sequence of arbitrary tokens, all within the tiny models' vocabulary of 512.
pub fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index * 31 + index * 7 + 3) % 509).collect()
}

/// Feeds the tokens, and returns the logits that follow them.
pub fn logits(engine: &mut dyn Engine, tokens: &[u32]) -> Vec<f32> {
    engine.feed(tokens).unwrap();
    engine.synchronize().unwrap();
    engine.logits().unwrap().to_vec()
}

/// Generates 32 tokens after a prompt, always taking the likeliest.
pub fn greedy(engine: &mut dyn Engine, prompt: &[u32]) -> Vec<u32> {
    let mut chosen = Vec::new();
    let mut input = prompt.to_vec();
    for _ in 0..32 {
        let logits = logits(engine, &input);
        let likeliest = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        input = vec![likeliest.unwrap() as u32];
        chosen.extend(&input);
    }
    chosen
}

/// The largest difference between two lists of logits. For scale, the logits of a synthetic model
/// have a spread of about 1.
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && a.iter().chain(b).all(|logit| logit.is_finite()));
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

/// Splits a GGUF into the two shards `STEM-00001-of-00002.gguf` and `STEM-00002-of-00002.gguf`.
pub fn split_gguf(source: &Path, stem: &Path) {
    use candle_core::quantized::gguf_file::{self, Content, Value};
    let mut file = std::fs::File::open(source).unwrap();
    let content = Content::read(&mut file).unwrap();
    let names = Vec::from_iter(content.tensor_infos.keys());
    for (number, half) in names.chunks(names.len().div_ceil(2)).enumerate() {
        let split_keys = [
            ("split.no", Value::U16(number as u16)),
            ("split.count", Value::U16(2)),
            ("split.tensors.count", Value::I32(names.len() as i32)),
        ];
        // As with llama-gguf-split, only the first shard has the model's metadata.
        let mut metadata = Vec::new();
        if number == 0 {
            metadata.extend(content.metadata.iter().map(|(key, value)| (key.as_str(), value)));
        }
        metadata.extend(split_keys.iter().map(|(key, value)| (*key, value)));
        let mut tensors = Vec::new();
        for name in half {
            tensors.push(content.tensor(&mut file, name, &candle_core::Device::Cpu).unwrap());
        }
        let named: Vec<_> = half.iter().map(|name| name.as_str()).zip(&tensors).collect();
        let path = format!("{}-0000{}-of-00002.gguf", stem.display(), number + 1);
        let mut shard = std::fs::File::create(path).unwrap();
        gguf_file::write(&mut shard, &metadata, &named).unwrap();
    }
}
