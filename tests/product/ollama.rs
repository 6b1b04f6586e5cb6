//! Tests of `-m ollama:NAME` and `verify`, on model stores laid out as Ollama writes them.

use candle_core::quantized::gguf_file::{self, Content};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use llm_dyno::units::Sha256;
use serde_json::{Value, json};

use crate::support::{Sandbox, split_gguf};

/// Where older versions of Ollama keep the manifest of the model `tiny`.
const OLD_NAME: &str = "ollama/manifests/registry.ollama.ai/library/tiny/latest";
/// Where newer versions keep it.
const NEW_NAME: &str = "ollama/manifests-v2/ollama.com/library/tiny/latest";

fn blob_path(content: impl AsRef<[u8]>) -> String {
    format!("ollama/blobs/sha256-{}", Sha256::of(content))
}

/// Stores a blob, and returns the manifest entry for it, which Ollama calls a layer.
fn layer(sandbox: &Sandbox, kind: &str, content: &[u8]) -> Value {
    sandbox.write(&blob_path(content), content);
    json!({
        "mediaType": format!("application/vnd.ollama.image.{kind}"),
        "digest": format!("sha256:{}", Sha256::of(content)),
        "size": content.len(),
    })
}

/// Stores a file of the sandbox as a blob, and returns a manifest with that blob as its only layer.
fn manifest_of(sandbox: &Sandbox, file: &str) -> Value {
    json!({ "layers": [layer(sandbox, "model", &sandbox.read(file))] })
}

/// Stores a manifest as a blob, and returns an entry for it in a manifest list. Such a list has a
/// variant of the model for each of Ollama's runners (engines).
fn reference(sandbox: &Sandbox, runner: &str, manifest: &Value) -> Value {
    let digest = layer(sandbox, "", manifest.to_string().as_bytes())["digest"].clone();
    json!({ "digest": digest, "runner": runner })
}

/// Makes an entry of a manifest list whose blob is not in the store.
fn not_pulled(runner: &str) -> Value {
    json!({ "digest": format!("sha256:{}", Sha256::of(runner)), "runner": runner })
}

fn list(entries: &[Value]) -> String {
    json!({ "mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": entries })
        .to_string()
}

#[track_caller]
fn assert_finds(sandbox: &Sandbox, name: &str, file: &str) {
    let manifest = sandbox.run(&format!("manifest -m ollama:{name}")).exits(0).json();
    assert_eq!(manifest["files"][0]["sha256"], Sha256::of(sandbox.read(file)).to_string());
}

fn verdicts(sandbox: &Sandbox, exit_code: i32) -> Vec<Value> {
    sandbox.run(&format!("verify {NEW_NAME} -o json")).exits(exit_code).column("status")
}

fn with_two_models() -> Sandbox {
    let sandbox = Sandbox::with_model();
    sandbox.synth("llama", "Q4_0", "other.gguf");
    sandbox
}

#[test]
fn names_are_looked_up_as_ollama_does() {
    let sandbox = with_two_models();
    let manifest = manifest_of(&sandbox, "m.gguf").to_string();
    sandbox.write(OLD_NAME, manifest_of(&sandbox, "other.gguf").to_string());
    for (path, name) in [
        ("manifests-v2/ollama.com/library/tiny/latest", "tiny"),
        ("manifests-v2/ollama.com/me/own/1b", "registry.ollama.ai/me/own:1b"),
        ("manifests-v2/host%3A5000/me/own/latest", "https://host:5000/me/own"),
        ("manifests-v2/hf.co/Owner/Repo-GGUF/Q4_K_M", "hf.co/owner/repo-gguf:q4_k_m"),
        ("manifests/ollama.com/library/older/latest", "older"),
    ] {
        sandbox.write(&format!("ollama/{path}"), &manifest);
        assert_finds(&sandbox, name, "m.gguf");
    }
    sandbox.run("bench -m ollama:tiny:7b").refuses(&["no model tiny:7b"]);
}

#[test]
fn a_manifest_list_gives_its_best_pulled_variant() {
    let sandbox = with_two_models();
    let ours = reference(&sandbox, "llamacpp", &manifest_of(&sandbox, "m.gguf"));
    let mut inline = manifest_of(&sandbox, "other.gguf");
    inline["runner"] = json!("ggml");
    inline["config"] = json!({ "mediaType": "", "digest": "", "size": 0 });

    sandbox.write(NEW_NAME, list(&[not_pulled("mlx"), inline.clone(), ours]));
    let ran = sandbox.run("bench -m ollama:tiny -p 4 -n 0 -r 1 -t 1 -o json").exits(0);
    assert_eq!(ran.column("model_sha256")[0], Sha256::of(sandbox.read("m.gguf")).to_string());
    sandbox.write(NEW_NAME, list(&[not_pulled("llamacpp"), inline]));
    assert_finds(&sandbox, "tiny", "other.gguf");
    sandbox.write(NEW_NAME, list(&[not_pulled("llamacpp")]));
    sandbox.run("bench -m ollama:tiny").refuses(&["ollama pull tiny"]);
    assert_eq!(verdicts(&sandbox, 1), ["missing"]);
}

#[test]
#[cfg(unix)]
fn verify_follows_a_linked_list_to_every_pulled_blob() {
    let sandbox = Sandbox::with_model();
    let variant = manifest_of(&sandbox, "m.gguf");
    let list = list(&[not_pulled("mlx"), reference(&sandbox, "llamacpp", &variant)]);
    sandbox.write(&blob_path(&list), &list);
    std::fs::create_dir_all(sandbox.path(NEW_NAME).parent().unwrap()).unwrap();
    let target = format!("../../../../blobs/sha256-{}", Sha256::of(&list));
    std::os::unix::fs::symlink(target, sandbox.path(NEW_NAME)).unwrap();
    // Three files are checked: the variant's manifest, its weights, and the list itself.
    assert_eq!(verdicts(&sandbox, 0), ["ok"; 3]);
    sandbox.run(&format!("memory -m ollama:tiny -c 1 --manifest {NEW_NAME}")).exits(0);

    let blobs = [variant.to_string().into_bytes(), sandbox.read("m.gguf"), list.into_bytes()];
    for (index, content) in blobs.iter().enumerate() {
        sandbox.write(&blob_path(content), [content, &b" "[..]].concat());
        assert_eq!(verdicts(&sandbox, 1)[index], "mismatch");
        sandbox.run("bench -m ollama:tiny").refuses(&["hash in its name"]);
        sandbox.write(&blob_path(content), content);
    }
}

#[test]
fn a_model_in_several_blobs_is_loaded_whole() {
    let sandbox = Sandbox::with_model();
    split_gguf(&sandbox.path("m.gguf"), &sandbox.path("s"));
    let shards = ["s-00002-of-00002.gguf", "s-00001-of-00002.gguf"];
    let layers = shards.map(|shard| layer(&sandbox, "model", &sandbox.read(shard)));
    sandbox.write(OLD_NAME, json!({ "layers": layers }).to_string());
    let hash = |model: &str| {
        let command = format!("bench -m {model} -p 4 -n 0 -r 1 -t 1 -o json");
        sandbox.run(&command).exits(0).column("model_sha256")
    };
    assert_eq!(hash("ollama:tiny"), hash(shards[0]));
}

#[test]
fn a_model_without_a_gguf_is_explained() {
    let sandbox = Sandbox::new();
    let mlx = json!({ "layers": [layer(&sandbox, "tensor", b"one tensor")] });
    sandbox.write(NEW_NAME, list(&[not_pulled("llamacpp"), reference(&sandbox, "mlx", &mlx)]));
    sandbox.run("bench -m ollama:tiny").refuses(&["only Ollama can load", "MLX"]);

    let config = layer(&sandbox, "config", br#"{"remote_host": "https://ollama.com:443"}"#);
    sandbox.write(NEW_NAME, json!({ "config": config, "layers": null }).to_string());
    sandbox.run("bench -m ollama:tiny").refuses(&["cloud"]);
    assert_eq!(verdicts(&sandbox, 0), ["ok"]);
}

/// Writes `m.gguf` again as `changed.gguf`, after `change` has edited its header, and stores that
/// as the model `tiny`.
fn rewrite(sandbox: &Sandbox, extra_tensor: Option<&str>, change: fn(&mut Content)) {
    let mut source = std::fs::File::open(sandbox.path("m.gguf")).unwrap();
    let mut content = Content::read(&mut source).unwrap();
    change(&mut content);
    let mut tensors = Vec::new();
    for name in content.tensor_infos.keys() {
        tensors.push((name.as_str(), content.tensor(&mut source, name, &Device::Cpu).unwrap()));
    }
    if let Some(name) = extra_tensor {
        let zeros = Tensor::zeros(32, DType::F32, &Device::Cpu).unwrap();
        tensors.push((name, QTensor::quantize(&zeros, GgmlDType::F32).unwrap()));
    }
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
    let metadata: Vec<_> = content.metadata.iter().map(|(key, value)| (&key[..], value)).collect();
    let mut output = std::fs::File::create(sandbox.path("changed.gguf")).unwrap();
    gguf_file::write(&mut output, &metadata, &tensors).unwrap();
    sandbox.write(OLD_NAME, manifest_of(sandbox, "changed.gguf").to_string());
}

#[test]
fn a_gguf_in_ollamas_own_layout_is_refused_as_such() {
    let sandbox = Sandbox::new();
    sandbox.synth("gemma3", "Q8_0", "m.gguf");
    let is_refused_for = |cause: &str| {
        for model in ["ollama:tiny", "changed.gguf"] {
            let command = format!("bench -m {model} -p 4 -n 0 -r 1 -t 1");
            sandbox.run(&command).refuses(&["only Ollama can load", cause]);
        }
        assert_finds(&sandbox, "tiny", "changed.gguf");
    };
    rewrite(&sandbox, Some("v.patch_embedding.weight"), |_| {});
    is_refused_for("vision");
    rewrite(&sandbox, None, |content| {
        let name = gguf_file::Value::String("gptoss".into());
        content.metadata.insert("general.architecture".into(), name);
    });
    is_refused_for("gptoss");
    rewrite(&sandbox, None, |content| {
        content.metadata.remove("gemma3.attention.layer_norm_rms_epsilon");
    });
    is_refused_for("layer_norm_rms_epsilon");
    // llama.cpp would load this file, but would miss Ollama's key and use the wrong rope base.
    rewrite(&sandbox, None, |content| {
        let base = content.metadata.remove("gemma3.rope.freq_base").unwrap();
        content.metadata.insert("gemma3.rope.global.freq_base".into(), base);
    });
    is_refused_for("rope.global.freq_base");

    // A key that only Ollama writes does no harm if nothing depends on it.
    rewrite(&sandbox, None, |content| {
        let flag = gguf_file::Value::Bool(false);
        content.metadata.insert("tokenizer.ggml.add_padding_token".into(), flag);
    });
    sandbox.run("bench -m ollama:tiny -p 4 -n 0 -r 1 -t 1").exits(0);
}

#[test]
fn a_tensor_type_of_ollamas_own_is_told_from_a_corrupt_blob() {
    let sandbox = Sandbox::with_model();
    let mut bytes = sandbox.read("m.gguf");
    let name = b"blk.0.ffn_up.weight";
    let name_start = bytes.windows(name.len()).position(|window| window == name).unwrap();
    // Set the tensor's type to 4, which upstream ggml does not use. Between the name and the type
    // lie the number of dimensions (4 bytes) and two lengths (8 bytes each).
    bytes[name_start + name.len() + 4 + 2 * 8] = 4;
    sandbox.write(OLD_NAME, json!({ "layers": [layer(&sandbox, "model", &bytes)] }).to_string());
    sandbox.run("bench -m ollama:tiny").refuses(&["only Ollama can load"]);
    sandbox.write(&blob_path(&bytes), &bytes[..100]);
    sandbox.run("bench -m ollama:tiny").refuses(&["pull the model again"]);
}
