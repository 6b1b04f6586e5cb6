//! The one llama.cpp of this process, with its functions and its layouts.

use std::ops::Deref;
use std::sync::OnceLock;

use super::functions::{Extended, Grammars, Graph, Llama, Pools, Registry};
use super::header;
use super::layout::Layouts;
use super::params::Params;
use crate::native::log;

/// Where a build's layouts came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Bundled,
    Header,
    Fingerprint,
}

/// A table that is `None` is one whose functions this build lacks.
pub struct Api {
    pub origin: Origin,
    pub llama: Llama,
    pub extended: Option<Extended>,
    pub registry: Option<Registry>,
    pub pools: Option<Pools>,
    pub graph: Option<Graph>,
    pub grammars: Option<Grammars>,
    pub(super) layouts: Layouts,
}

/// This lets callers write `api().llama_free` for the functions that are used most.
impl Deref for Api {
    type Target = Llama;

    fn deref(&self) -> &Llama {
        &self.llama
    }
}

/// It is set once, because the libraries of two builds have the same names and cannot share a process.
pub(super) static API: OnceLock<Api> = OnceLock::new();

/// Returns the build that was loaded into this process, or else the bundled one.
pub fn api() -> &'static Api {
    API.get_or_init(|| {
        let header = include_str!(env!("DYNO_LLAMA_HEADER"));
        let api = Api {
            origin: Origin::Bundled,
            llama: Llama::bundled(),
            extended: Some(Extended::bundled()),
            registry: Some(Registry::bundled()),
            pools: Some(Pools::bundled()),
            graph: Some(Graph::bundled()),
            grammars: Some(Grammars::bundled()),
            layouts: header::layouts(header).expect("a test reads the bundled header"),
        };
        log::install();
        // SAFETY: the function takes no arguments. A program that links us may have called it too.
        unsafe { (api.llama_backend_init)() };
        api
    })
}

impl Api {
    pub fn is_bundled(&self) -> bool {
        self.origin == Origin::Bundled
    }

    pub fn model_params(&'static self) -> Params {
        let Layouts { model, constants, .. } = &self.layouts;
        Params::defaults(self.llama_model_default_params, model, constants)
    }

    pub fn context_params(&'static self) -> Params {
        let Layouts { context, constants, .. } = &self.layouts;
        Params::defaults(self.llama_context_default_params, context, constants)
    }

    /// Whether a model can be loaded without its weights, to learn how much memory it would take.
    pub fn has_dry_runs(&self) -> bool {
        self.layouts.model.field("no_alloc").is_some() && self.memory_breakdown.is_some()
    }
}

/// Lists what this process's build cannot do that the bundled one can, each with the reason.
pub fn describe_lacks() -> Vec<(String, String)> {
    const IN_COMMON: &str = "it is in llama.cpp's `common` library, which has no C interface";
    let api = api();
    let mut lacks = Vec::new();
    let mut add_unless = |is_there: bool, feature: &str, reason: &str| {
        if !is_there {
            lacks.push((feature.to_owned(), reason.to_owned()));
        }
    };
    add_unless(api.is_bundled(), "-fitt, -fitc", IN_COMMON);
    add_unless(api.is_bundled(), "--speculate mtp", IN_COMMON);
    add_unless(api.graph.is_some(), "profile", "its tensors have another layout");
    add_unless(api.grammars.is_some(), "--json-schema", "it has no llama_sampler_apply");
    add_unless(api.pools.is_some(), "-C, --cpu-strict, --poll", "it has no thread pools");
    add_unless(api.registry.is_some(), "-dev, --rpc", "it has no list of devices");
    let reason = "it has no dry runs, so each context is really allocated";
    add_unless(api.has_dry_runs(), "memory without loading", reason);

    let Layouts { model, context, constants } = &api.layouts;
    let has = |field: &str| model.field(field).is_some() || context.field(field).is_some();
    for (flag, field) in [
        ("--repack 0", "use_extra_bufts"),
        ("--no-host", "no_host"),
        ("-lzm", "lazy_mode"),
        ("-nopo", "op_offload"),
    ] {
        add_unless(has(field), flag, &format!("it lacks {field}"));
    }
    add_unless(has("load_mode") || has("use_direct_io"), "-lm dio", "it lacks use_direct_io");
    for mode in ["row", "tensor"] {
        let constant = format!("LLAMA_SPLIT_MODE_{}", mode.to_uppercase());
        let reason = format!("it lacks {constant}");
        add_unless(constants.contains_key(&constant), &format!("-sm {mode}"), &reason);
    }
    lacks
}
