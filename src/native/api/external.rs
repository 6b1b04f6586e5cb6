//! Loads a user's own build of llama.cpp into this process, in place of the bundled one.

use std::ffi::{CString, OsString, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;
use serde::{Deserialize, Serialize};

use super::functions::{Extended, Grammars, Graph, Llama, Lookup, Pools, Registry};
use super::header;
use super::known_layouts::Fingerprint;
use super::layout::Layouts;
use super::params::written_by;
use super::table::{API, Api, Origin};
use crate::error::{Error, Result};
use crate::files;
use crate::native::c_strings::c_path;
use crate::native::{log, sys};

/// The files of one build.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Libraries {
    /// The path of libllama.
    pub llama: PathBuf,
    /// The folders in which the system is to look first for the libraries that libllama needs.
    pub search_path: Vec<PathBuf>,
    /// The folders that may hold back ends as modules, as in a build with `GGML_BACKEND_DL`.
    pub module_folders: Vec<PathBuf>,
    pub header: Option<Header>,
}

impl Libraries {
    /// The environment variable that tells the system where to look for shared libraries.
    pub const SEARCH_VARIABLE: &str = if cfg!(windows) {
        "PATH"
    } else if cfg!(target_os = "macos") {
        "DYLD_LIBRARY_PATH"
    } else {
        "LD_LIBRARY_PATH"
    };

    /// The value that this variable must have when a process starts that is to load the build.
    ///
    /// A build may bring its own OpenMP and C++ libraries, as conda's do. They are loaded with the
    /// program, so they must be found from the start, or the build would run on the system's.
    pub fn search_variable(&self) -> Result<OsString> {
        let inherited = std::env::var_os(Self::SEARCH_VARIABLE).unwrap_or_default();
        let mut folders = self.search_path.clone();
        // An empty entry would stand for the current folder.
        let is_new =
            |folder: &PathBuf| folder != Path::new("") && !self.search_path.contains(folder);
        folders.extend(std::env::split_paths(&inherited).filter(is_new));
        std::env::join_paths(folders).map_err(|cause| Error::bad_file(&self.llama, cause))
    }
}

/// A build's `llama.h`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub path: PathBuf,
    /// Whether we compiled the libraries from this very file. Any other header may be left over
    /// from another version, and is checked against the library.
    pub is_certain: bool,
}

/// Makes these libraries the llama.cpp of this process. That must happen before any model is loaded,
/// and the process must have been started with their `search_path`.
pub fn load(libraries: &Libraries) -> Result<()> {
    let path = &libraries.llama;
    if cfg!(feature = "cuda") {
        return Err(Error::Unsupported(
            "this llm-dyno is linked to shared libraries of its own llama.cpp, which would be mixed \
             up with another build's; use an llm-dyno that was built without `--features cuda`"
                .into(),
        ));
    }
    // SAFETY: this runs the libraries' code, which the user has asked for by naming them.
    let library = unsafe { Library::new(path) }.map_err(|cause| cannot_load(path, &cause))?;
    // The tables point into the library, so it is never unloaded.
    let library: &Library = Box::leak(Box::new(library));
    let symbol = |name: &str| {
        // SAFETY: only the symbol's address is read.
        unsafe { library.get::<*mut c_void>(name) }.ok().map(|address| *address)
    };
    let is_ik = symbol("llama_token_to_piece_vocab").is_some();
    let lookup = |name: &str, name_in_ik: Option<&str>| match name_in_ik {
        Some(other_name) if is_ik => symbol(other_name),
        _ => symbol(name),
    };

    let too_old = |name| {
        Error::bad_file(path, format!("it has no {name}; llm-dyno runs llama.cpp from b5649 on"))
    };
    let mut llama = Llama::find(&lookup).map_err(too_old)?;
    let extended = Extended::find(&lookup).ok();
    if extended.is_none() && llama.llama_decode.is_none() {
        return Err(too_old("llama_decode"));
    }
    let (layouts, origin) = find_layouts(libraries, &llama, &lookup)?;
    log::install_in(llama.llama_log_set);

    let registry = Registry::find(&lookup).ok();
    if let Some(registry) = &registry {
        load_modules(registry, libraries)?;
    }
    // If the CPU back end is a module, its functions are found only through the registry.
    let with_cpu_module = |name: &str, _: Option<&str>| {
        symbol(name).or_else(|| function_of_cpu_backend(registry.as_ref()?, name))
    };
    let pools = Pools::find(&with_cpu_module).ok();
    if let Some(address) = with_cpu_module("ggml_backend_cpu_is_numa", None) {
        // SAFETY: this is the registry's name for `ggml_is_numa`.
        let is_numa =
            unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> bool>(address) };
        llama.ggml_is_numa = Some(is_numa);
    }
    // We read tensors through the bundled definition of their struct.
    let graph = Graph::find(&lookup).ok().filter(|graph| {
        // SAFETY: both functions only return a constant.
        registry.is_some()
            && unsafe { (graph.ggml_tensor_overhead)() == sys::ggml_tensor_overhead() }
    });
    if graph.is_none() {
        llama.tensor_of = None;
    }
    // The shim reads a `std::map`, whose layout differs between LLVM's C++ library and GNU's.
    let uses_other_cxx_library = cfg!(target_os = "linux") && symbol("_ZNSt3__14coutE").is_some();
    if registry.is_none() || uses_other_cxx_library {
        llama.memory_breakdown = None;
    }
    // SAFETY: the function takes no arguments.
    unsafe { (llama.llama_backend_init)() };

    let grammars = Grammars::find(&lookup).ok();
    let api = Api { origin, llama, extended, registry, pools, graph, grammars, layouts };
    API.set(api).map_err(|_| Error::Usage("this process already runs another llama.cpp".into()))
}

fn cannot_load(path: &Path, cause: &libloading::Error) -> Error {
    // The system's own message, which names a missing dependency, is the error's source.
    let reason = std::error::Error::source(cause).map_or(cause.to_string(), ToString::to_string);
    Error::bad_file(path, format!("it cannot be loaded: {reason}"))
}

fn find_layouts(libraries: &Libraries, llama: &Llama, lookup: Lookup) -> Result<(Layouts, Origin)> {
    let [model, context] = llama.default_params().map(written_by);
    let fingerprint = Fingerprint { model, context };
    let Some(Header { path, is_certain }) = &libraries.header else {
        let problem = "llm-dyno does not know the layout of this version's parameters; \
                       put the build's llama.h beside the library";
        let layouts = fingerprint.layouts().ok_or(Error::bad_file(&libraries.llama, problem))?;
        return Ok((layouts, Origin::Fingerprint));
    };

    let text = files::read_text(path)?;
    let layouts = header::layouts(&text).map_err(|problem| Error::bad_file(path, problem))?;
    if layouts.model.size().max(layouts.context.size()) > fingerprint.model.len() {
        return Err(Error::bad_file(path, "its parameter structs are larger than 1 KiB"));
    }
    if *is_certain {
        return Ok((layouts, Origin::Header));
    }
    let mismatch = fingerprint
        .contradicts(&layouts)
        .or_else(|| newer_than_library(&text, &layouts, &fingerprint, lookup));
    if let Some(evidence) = mismatch {
        let library = libraries.llama.display();
        return Err(Error::bad_file(
            path,
            format!(
                "this header does not match {library}: {evidence}. \
                 Build again, or name the commit as CHECKOUT@REF"
            ),
        ));
    }
    Ok((layouts, Origin::Header))
}

/// A newer header can add a field where the library has padding, and the default parameters do not
/// show that. Such a header also declares functions that the library lacks.
fn newer_than_library(
    text: &str,
    layouts: &Layouts,
    fingerprint: &Fingerprint,
    lookup: Lookup,
) -> Option<String> {
    let missing = header::functions(text).into_iter().find(|name| lookup(name, None).is_none())?;
    let certain = fingerprint.layouts()?;
    let has_doubtful_field = layouts.model != certain.model || layouts.context != certain.context;
    has_doubtful_field.then(|| format!("the library has no {missing}"))
}

/// Loads the back ends of a build that keeps them as modules. ggml's own search would also try the
/// current folder, and so run code that the user has not named.
fn load_modules(registry: &Registry, libraries: &Libraries) -> Result<()> {
    // SAFETY: the name outlives the call.
    let has_cpu = || unsafe { !(registry.ggml_backend_reg_by_name)(c"CPU".as_ptr()).is_null() };
    for folder in &libraries.module_folders {
        if has_cpu() {
            break;
        }
        // SAFETY: the path outlives the call.
        unsafe { (registry.ggml_backend_load_all_from_path)(c_path(folder)?.as_ptr()) };
        if has_cpu() {
            require_gpu_modules(folder)?;
        }
    }
    if !has_cpu() {
        let problem = "the build has no CPU back end (libggml-cpu) that loads on this CPU";
        return Err(Error::bad_file(&libraries.llama, problem));
    }
    Ok(())
}

/// ggml silently skips a GPU's module that cannot be loaded, and the user would then take the CPU's
/// rates for the GPU's.
fn require_gpu_modules(folder: &Path) -> Result<()> {
    for backend in ["cuda", "hip", "vulkan", "sycl", "metal", "musa", "cann", "opencl"] {
        let module = folder.join(libloading::library_filename(format!("ggml-{backend}")));
        if module.exists() {
            // SAFETY: ggml has just loaded this module, or has tried to.
            let loaded = unsafe { Library::new(&module) };
            std::mem::forget(loaded.map_err(|cause| cannot_load(&module, &cause))?);
        }
    }
    Ok(())
}

fn function_of_cpu_backend(registry: &Registry, name: &str) -> Option<*mut c_void> {
    let name = CString::new(name).ok()?;
    // SAFETY: `load_modules` has made sure that there is a CPU back end, and the names outlive the calls.
    let address = unsafe {
        let cpu = (registry.ggml_backend_reg_by_name)(c"CPU".as_ptr());
        (registry.ggml_backend_reg_get_proc_address)(cpu, name.as_ptr())
    };
    (!address.is_null()).then_some(address)
}
