//! The enums whose values are spelled the same way in flags, records and tables.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares an enum whose variants are written `Variant = "spelling"`. That one spelling is used
/// by serde, `Display` and `FromStr`.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $text)] $variant),+
        }

        impl $name {
            /// Every variant, in the order of their declaration.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $text),+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().as_str() {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(format!("expected one of {}", [$($text),+].join(", "))),
                }
            }
        }
    };
}

choice!(
    /// An inference engine.
    EngineKind { Llama = "llama", Candle = "candle" }
);
choice!(
    /// The file format of a model's weights.
    Format { Gguf = "gguf", Safetensors = "safetensors" }
);
choice!(
    /// How a check ended.
    Outcome { Ok = "ok", Failed = "failed", Skipped = "skipped" }
);
choice!(
    /// Where speculative decoding gets its draft tokens from.
    Speculation {
        /// Plain decoding, without drafts.
        None = "none",
        /// The draft is what followed the latest tokens when they occurred earlier in the text.
        Ngram = "ngram",
        /// A second, smaller model writes the draft.
        Draft = "draft",
        /// The model's own multi-token prediction (MTP) heads write the draft.
        Mtp = "mtp",
    }
);
choice!(
    /// Why a reply ended.
    FinishReason {
        /// The model ended its text.
        Stop = "stop",
        /// The reply reached the limit on its tokens.
        Length = "length",
    }
);
choice!(
    /// The part of a model that a kernel belongs to.
    Role {
        Embedding = "embedding",
        Attention = "attention",
        FeedForward = "feed-forward",
        Experts = "experts",
        Recurrent = "recurrent",
        OutputHead = "output head",
        /// The profiler cannot tell which part the kernel belongs to.
        Other = "other",
        /// This marks time in which no kernel runs.
        Outside = "outside",
    }
);
choice!(
    /// How `profile` times the kernels.
    Method {
        /// One of llama.cpp's CPU threads reads the clock after each kernel.
        Ticks = "ticks",
        /// The times are those of the `tracing` spans in candle's models.
        Spans = "spans",
        /// The profiler waits for the device after each node of the graph.
        Synchronized = "synchronized",
        /// The times are the GPU's own, from CUPTI, which is CUDA's profiling interface.
        DeviceTimestamps = "cupti",
    }
);
choice!(
    /// A property that `profile --by` can group kernels by.
    Facet { Op = "op", Type = "type", Name = "name", Shape = "shape", Layer = "layer", Role = "role", Device = "device" }
);
choice!(
    /// Another tool's result format that `export` can write. docs/results.md describes each.
    Target { Registry = "registry", BenchmarkResult = "benchmark-result", ThreadArm = "thread-arm" }
);
choice!(
    /// What limits a kernel's speed: the memory's bandwidth, or the device's rate of arithmetic.
    Bound { Memory = "memory", Arithmetic = "arithmetic" }
);
choice!(
    /// A setting that is on, off, or left for the engine to decide.
    Switch { On = "on", Off = "off", Auto = "auto" }
);
choice!(
    /// How a model is split over GPUs.
    SplitMode { None = "none", Layer = "layer", Row = "row", Tensor = "tensor" }
);
choice!(
    /// How llama.cpp's threads are spread over NUMA nodes.
    Numa { Distribute = "distribute", Isolate = "isolate", Numactl = "numactl" }
);
choice!(
    /// How llama.cpp reads the weights.
    LoadMode {
        Auto = "auto",
        None = "none",
        Mmap = "mmap",
        Mlock = "mlock",
        MmapMlock = "mmap+mlock",
        DirectIo = "dio",
    }
);
choice!(
    /// The type of a KV cache's elements.
    CacheType {
        F32 = "f32",
        F16 = "f16",
        Bf16 = "bf16",
        Q8_0 = "q8_0",
        Q4_0 = "q4_0",
        Q4_1 = "q4_1",
        Q5_0 = "q5_0",
        Q5_1 = "q5_1",
        Iq4Nl = "iq4_nl",
    }
);
choice!(
    /// How the KV cache is filled up to a test's depth, before the timing starts.
    Fill {
        /// Every token is run through the model.
        Computed = "computed",
        /// Only a few tokens are run through the model, and their cache entries are repeated.
        Fast = "fast",
    }
);
choice!(
    /// Whether a test feeds the model random tokens, or those of a built-in text.
    Input { Random = "random", Text = "text" }
);
