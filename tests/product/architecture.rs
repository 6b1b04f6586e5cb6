//! Holds the source to the order of folders that docs/architecture.md gives.

use std::path::Path;

use regex::Regex;

#[test]
fn a_folder_imports_only_from_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = std::fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let layers = manual.lines().skip_while(|line| !line.starts_with("| `cli/`"));
    let layers = layers.map_while(|line| line.split('|').nth(1));
    let layers = Vec::from_iter(layers.map(|cell| cell.replace(['`', '/', ','], "")));
    let depth = |module: &str| layers.iter().position(|it| it.split(' ').any(|it| it == module));
    let import = Regex::new(r"crate::(\{|\w+)").unwrap();

    let mut imports = 0;
    for file in walkdir::WalkDir::new(root.join("src")).into_iter().map(Result::unwrap) {
        let path = file.path().strip_prefix(root.join("src")).unwrap();
        let module = path.with_extension("").iter().next().map(|it| it.display().to_string());
        let Some(module) = module.filter(|it| !["lib", "main"].contains(&it.as_str())) else {
            continue;
        };
        if path.extension().is_none_or(|it| it != "rs") {
            continue;
        }
        let own = depth(&module).unwrap_or_else(|| panic!("the manual lacks {module}"));
        for found in import.captures_iter(&std::fs::read_to_string(file.path()).unwrap()) {
            assert!(depth(&found[1]) >= Some(own), "{} uses {}", path.display(), &found[0]);
            imports += 1;
        }
    }
    assert!(imports > 100, "only {imports} imports were seen");
}
