//! Two questions about a library or a program on Linux, whose answers make for clearer errors.

use std::fs::File;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;

use crate::error::{Error, Result};

/// Returns `None` for a file in another format, as on macOS and Windows.
fn open(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}

/// Refuses a library for another kind of CPU. The system would only say that there is no such file.
pub fn require_this_architecture(library: &Path) -> Result<()> {
    let this_program = std::env::current_exe().ok().and_then(|path| open(&path));
    let (Some(theirs), Some(ours)) = (open(library), this_program) else { return Ok(()) };
    if theirs.ehdr.e_machine == ours.ehdr.e_machine {
        return Ok(());
    }
    let [theirs, ours] = [theirs, ours].map(|file| {
        elf::to_str::e_machine_to_human_str(file.ehdr.e_machine).unwrap_or("an unknown one")
    });
    Err(Error::bad_file(
        library,
        format!("it is for another CPU: {theirs}, and this one is {ours}"),
    ))
}

/// Whether this is a program that loads no library of llama.cpp, and so has its own copy built in.
pub fn is_linked_statically(program: &Path) -> bool {
    let Some(mut file) = open(program) else { return false };
    let mut name_offsets = Vec::new();
    if let Ok(Some(entries)) = file.dynamic() {
        let needed = entries.iter().filter(|entry| entry.d_tag == elf::abi::DT_NEEDED);
        name_offsets.extend(needed.map(|entry| entry.d_val() as usize));
    }
    let Ok(Some((_, names))) = file.dynamic_symbol_table() else { return true };
    !name_offsets.iter().any(|&offset| names.get(offset).is_ok_and(|name| name.contains("llama")))
}
