//! Tests that the source follows the rules of docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::regex;

/// A module's path from the crate's root, such as `["record", "row"]`. Each module is one file.
type Module = Vec<String>;

/// The code of every module under `src/`, without comments and without its tests.
fn sources() -> BTreeMap<Module, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for file in walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap) {
        if file.path().extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let path = file.path().strip_prefix(&root).unwrap().with_extension("");
        let mut module = Vec::from_iter(path.iter().map(|part| part.display().to_string()));
        module.pop_if(|last| last == "mod");
        if module == ["lib"] || module == ["main"] {
            continue;
        }
        let text = std::fs::read_to_string(file.path()).unwrap();
        let code = text.split("\nmod tests {").next().unwrap();
        sources.insert(module, regex!(r"(?m)^\s*//.*$").replace_all(code, "").into_owned());
    }
    assert!(sources.len() > 100, "only {} files were seen", sources.len());
    sources
}

/// Every path with `::` in the code. `a::{b, c::d}` gives `a`, `a::b` and `a::c::d`.
fn paths(code: &str) -> Vec<Module> {
    let mut found = Vec::new();
    let mut path = Module::new();
    // For each open brace, the path that the names inside it continue.
    let mut prefixes: Vec<Module> = Vec::new();
    let mut previous = "";
    for token in regex!(r"\w+|::|\S").find_iter(code).map(|token| token.as_str()) {
        let continues = previous == "::";
        match token {
            "::" => {}
            "{" if continues => prefixes.push(std::mem::take(&mut path)),
            "*" | "self" if continues || !prefixes.is_empty() => {
                if !continues {
                    path = prefixes.last().cloned().unwrap_or_default();
                }
                path.push(token.to_owned());
            }
            name if name.starts_with(|first: char| first.is_alphabetic() || first == '_') => {
                if !continues {
                    found.push(std::mem::replace(
                        &mut path,
                        prefixes.last().cloned().unwrap_or_default(),
                    ));
                }
                path.push(name.to_owned());
            }
            other => {
                found.push(std::mem::take(&mut path));
                if other == "}" {
                    prefixes.pop();
                }
            }
        }
        previous = token;
    }
    found.push(path);
    found.retain(|path| path.len() > 1);
    found
}

/// Maps each module to the modules whose names it uses. Using a name that a `mod.rs` re-exports
/// counts as importing that `mod.rs`.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let sources = sources();
    let mut all = BTreeMap::new();
    for (module, code) in &sources {
        let mut imported = BTreeSet::new();
        for path in paths(code) {
            let mut target = module.clone();
            for part in path {
                match part.as_str() {
                    "crate" => target.clear(),
                    "super" => drop(target.pop()),
                    "self" => {}
                    _ => target.push(part),
                }
            }
            while !target.is_empty() && !sources.contains_key(&target) {
                target.pop();
            }
            if target != *module {
                imported.insert(target);
            }
        }
        all.insert(module.clone(), imported);
    }
    all
}

#[test]
fn nested_imports_are_read_path_by_path() {
    let found = paths("use super::{a, b::{self, C}, d::*}; fn f() { e::g(); }");
    let found = Vec::from_iter(found.iter().map(|path| path.join("::")));
    assert_eq!(found, ["super::a", "super::b::self", "super::b::C", "super::d::*", "e::g"]);
}

#[test]
fn a_folder_imports_only_from_those_below_it() {
    let manual = include_str!("../../docs/architecture.md");
    let table = manual.lines().skip_while(|line| !line.starts_with("| `cli/`"));
    let first_cells = table.map_while(|line| line.split('|').nth(1));
    let layers = Vec::from_iter(first_cells.map(|cell| cell.replace(['`', '/', ','], "")));
    // A folder's depth is its row in the manual's table.
    let depth = |module: &Module| {
        let folder = module.first().expect("nothing is imported from the crate's root");
        let found = layers.iter().position(|layer| layer.split(' ').any(|name| name == folder));
        found.unwrap_or_else(|| panic!("the manual lacks {folder}"))
    };
    for (module, imported) in imports() {
        for other in imported {
            assert!(depth(&other) >= depth(&module), "{module:?} uses {other:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_directly_or_in_a_circle() {
    let imports = imports();
    let leads_to = |start: &Module, goal: &Module| {
        let (mut seen, mut unvisited) = (BTreeSet::new(), vec![start]);
        while let Some(module) = unvisited.pop() {
            if seen.insert(module) {
                unvisited.extend(imports.get(module).into_iter().flatten());
            }
        }
        seen.contains(goal)
    };
    let mut in_circles = Vec::new();
    for (module, imported) in &imports {
        for other in imported.iter().filter(|other| leads_to(other, module)) {
            in_circles.push(format!("{} uses {}", module.join("/"), other.join("/")));
        }
    }
    assert!(in_circles.is_empty(), "these imports lie on circles:\n{}", in_circles.join("\n"));
}

#[test]
fn only_the_engines_and_their_kinds_ask_which_engine_it_is() {
    let comparison = regex!(
        r"(==|!=|contains\(&|matches!\([^)]*)\s*\(?EngineKind::(Llama|Candle)|EngineKind::(Llama|Candle)[^;\n]*=>"
    );
    for (module, code) in sources() {
        if module[0] != "engine" && module.last().unwrap() != "engine_kind" {
            assert_eq!(comparison.find(&code).map(|found| found.as_str()), None, "in {module:?}");
        }
    }
}
