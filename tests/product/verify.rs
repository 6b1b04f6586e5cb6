//! Tests of `manifest` and `verify`.

use llm_dyno::units::Sha256;
use serde_json::json;

use crate::support::Sandbox;

/// Flips a bit in the byte that `place` picks, and keeps the file's size and modification time.
fn flip(sandbox: &Sandbox, name: &str, place: impl Fn(&[u8]) -> usize) {
    let modified = sandbox.path(name).metadata().unwrap().modified().unwrap();
    let mut bytes = sandbox.read(name);
    let place = place(&bytes);
    bytes[place] ^= 1;
    sandbox.write(name, bytes);
    std::fs::File::options()
        .write(true)
        .open(sandbox.path(name))
        .unwrap()
        .set_modified(modified)
        .unwrap();
}

#[test]
fn a_checksum_file_reads_the_same_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let name = "sub/my model (v2) [q4].gguf";
    sandbox.write(&format!("store/{name}"), "weights");
    let sha256 = Sha256::of("weights").to_string();
    let plain = format!("{sha256}  {name}\n");
    let from_windows = format!("\u{feff}{sha256}  .\\{}\r\n", name.replace('/', "\\"));
    let versions: [Vec<u8>; 5] = [
        format!("\u{feff}{plain}").into(),
        format!("# sums\r\n{} *./{name}", sha256.to_uppercase()).into(),
        format!("SHA256 ({name}) = {sha256}\nSIZE ({name}) = 7\n").into(),
        from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        plain.into(),
    ];
    for saved in versions {
        sandbox.write("store/SUMS", &saved);
        let ran = sandbox.run("verify store/SUMS -o json").exits(0);
        assert_eq!(ran.column("path"), [format!("store/{name}")]);
        assert_eq!(ran.column("status"), ["ok"]);
    }
}

#[test]
fn other_tools_manifests_find_their_files() {
    let sandbox = Sandbox::new();
    let sha256 = Sha256::of("weights");
    sandbox.write("repo/models/m.gguf", "weights");
    let download = json!({ "filename": "m.gguf", "relative_local_path": "models/m.gguf", "sha256": sha256, "size_bytes": 7 });
    sandbox.write("repo/environment/download.json", download.to_string());
    sandbox.write(
        "repo/models/m.gguf.pointer",
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize 7\n"),
    );
    sandbox.write("repo/models/m.gguf.sha256", sha256.to_string());
    let command = "verify repo/environment/download.json repo/models/m.gguf.pointer repo/models/m.gguf.sha256 -o json";
    assert_eq!(sandbox.run(command).exits(0).column("status"), ["ok"; 3]);
    flip(&sandbox, "repo/models/m.gguf", |_| 0);
    assert_eq!(sandbox.run(command).exits(1).column("status"), ["mismatch"; 3]);
    std::fs::remove_file(sandbox.path("repo/models/m.gguf")).unwrap();
    assert_eq!(sandbox.run(command).exits(1).column("status"), ["missing"; 3]);
}

#[test]
fn tensor_hashes_tell_weights_from_metadata() {
    let sandbox = Sandbox::with_model();
    sandbox.run("manifest m.gguf --tensors --out pinned/m.json").exits(0);
    sandbox.run("verify pinned/m.json").exits(0);
    flip(&sandbox, "m.gguf", |bytes| {
        bytes.windows(7).position(|window| window == b"weights").unwrap()
    });
    assert!(sandbox.run("verify pinned/m.json").exits(1).stdout.contains("only metadata changed"));
    flip(&sandbox, "m.gguf", |bytes| bytes.len() - 1);
    assert_eq!(
        sandbox.run("verify pinned/m.json -o json").exits(1).column("differing_tensors"),
        [json!(["blk.1.ffn_up.weight"])]
    );
}

#[test]
fn a_changed_file_is_never_given_its_old_hash() {
    let sandbox = Sandbox::with_model();
    // A file's hash is cached only once the file is two seconds old.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let hash = || sandbox.run("memory -m m.gguf -c 1 -o json").exits(0).column("model_sha256");
    let before = hash();
    assert_eq!(sandbox.files("cache/hashes").len(), 1);
    flip(&sandbox, "m.gguf", |bytes| bytes.len() - 1);
    assert_ne!(hash(), before);
}

#[test]
fn a_manifest_without_entries_is_an_error() {
    let sandbox = Sandbox::new();
    let ours =
        json!({ "format": "llm-dyno-manifest", "version": 1, "root": "manifest", "files": [] })
            .to_string();
    for content in [
        "",
        "# nothing\n",
        "TIMESTAMP = 1\n",
        "{}",
        "[]",
        r#"{"layers": []}"#,
        "<html></html>",
        &ours,
    ] {
        sandbox.write("SUMS", content);
        sandbox.run("verify SUMS").refuses(&["SUMS"]);
    }
}
