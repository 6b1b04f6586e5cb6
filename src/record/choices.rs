//! The enums that have one spelling in flags, records and tables.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $text)] $variant),+
        }

        impl $name {
            /// In the order of their declaration.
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
    /// How weights are stored.
    Format { Gguf = "gguf", Safetensors = "safetensors" }
);
choice!(
    /// How a check ended.
    Outcome { Ok = "ok", Failed = "failed", Skipped = "skipped" }
);
choice!(
    /// What guesses tokens ahead.
    Speculation { None = "none", Ngram = "ngram", Draft = "draft", Mtp = "mtp" }
);
choice!(
    /// Why a reply ended.
    FinishReason { Stop = "stop", Length = "length" }
);
choice!(
    /// The part of a model that a kernel works for.
    Role {
        Embedding = "embedding",
        Attention = "attention",
        FeedForward = "feed-forward",
        Experts = "experts",
        Recurrent = "recurrent",
        OutputHead = "output head",
        /// The observer cannot tell.
        Other = "other",
        /// No kernel runs.
        Outside = "outside",
    }
);
choice!(
    /// How kernels are timed.
    Method { Ticks = "ticks", Spans = "spans", Synchronized = "synchronized", DeviceTimestamps = "cupti" }
);
choice!(
    /// What kernels can be grouped by.
    Facet { Op = "op", Type = "type", Name = "name", Shape = "shape", Layer = "layer", Role = "role", Device = "device" }
);
choice!(
    /// A format that a record can be exported to.
    Target { Registry = "registry", BenchmarkResult = "benchmark-result", ThreadArm = "thread-arm" }
);
choice!(
    /// What limits a kernel.
    Bound { Memory = "memory", Arithmetic = "arithmetic" }
);
choice!(
    /// A setting that the engine can also decide.
    Switch { On = "on", Off = "off", Auto = "auto" }
);
choice!(
    /// How a model is split over GPUs.
    SplitMode { None = "none", Layer = "layer", Row = "row", Tensor = "tensor" }
);
choice!(
    /// How llama.cpp's threads are spread over memory nodes.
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
    /// How a cache is brought to a depth.
    Fill {
        Computed = "computed",
        /// A few computed rows, repeated.
        Fast = "fast",
    }
);
choice!(
    /// The tokens that are fed.
    Input { Random = "random", Text = "text" }
);
