//! Tests that the language model within a multimodal checkpoint runs, with its chat template.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::tiny;

/// Gives a text model's tensor the name that it has within a multimodal checkpoint.
type Rename = fn(&str) -> String;

/// Copies the checkpoint `text` to `wrapped`, with its tensors renamed and a vision tower added.
fn wrap(sandbox: &Sandbox, family: &str, rename: Rename, vision_tower: &str) {
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("wrapped/{name}"), sandbox.read(&format!("text/{name}")));
    }
    let config = json!({ "model_type": "llava", "text_config": tiny::config(family) });
    sandbox.write("wrapped/config.json", config.to_string());
    let mut tensors = HashMap::new();
    for (name, tensor) in
        safetensors::load(sandbox.path("text/model.safetensors"), &Device::Cpu).unwrap()
    {
        tensors.insert(rename(&name), tensor);
    }
    tensors.insert(vision_tower.into(), Tensor::ones((64, 64), DType::F32, &Device::Cpu).unwrap());
    safetensors::save(&tensors, sandbox.path("wrapped/model.safetensors")).unwrap();
}

#[test]
fn both_layouts_of_tensor_names_give_the_text_model_on_both_engines() {
    let layouts: [(Rename, &str); 2] = [
        (|name| format!("language_model.{name}"), "vision_tower.patches.weight"),
        (
            |name| name.replacen("model.", "model.language_model.", 1),
            "model.vision_tower.patches.weight",
        ),
    ];
    // gemma3 uses its embeddings as the output head, and the others have a separate head.
    for family in ["gemma3", "mistral", "qwen2"] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "text");
        let outcome = |model: &str| {
            let run =
                format!("run -m {model} -e llama,candle --prompt hi --raw -n 12 -r 1 -t 1 -o json");
            let bench = format!("bench -m {model} -e llama,candle -p 4 -n 0 -r 1 -t 1 -o json");
            let parameters = sandbox.run(&bench).exits(0).column("model_n_params");
            assert!(parameters[0].is_u64());
            (sandbox.run(&run).exits(0).column("text"), parameters)
        };
        let expected = outcome("text");
        for (rename, vision_tower) in layouts {
            wrap(&sandbox, family, rename, vision_tower);
            assert_eq!(outcome("wrapped"), expected, "{family} beside {vision_tower}");
        }
    }
}

fn prompt(sandbox: &Sandbox, engine: &str) -> Value {
    let command = format!("run -m m -e {engine} --system rule --prompt hi --dry-run -o json");
    sandbox.run(&command).exits(0).column("text").remove(0)
}

fn write_template(sandbox: &Sandbox, file: &str, template: impl Into<Value>) {
    sandbox.write(&format!("m/{file}"), json!({ "chat_template": template.into() }).to_string());
}

#[test]
fn chat_template_json_is_used_where_there_is_no_other_template() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "m");
    let labelled = |label: &str| format!("{label}:{{{{ messages[-1].content }}}}");
    let expect = |text: &str| {
        for engine in ["llama", "candle"] {
            assert_eq!(prompt(&sandbox, engine), text, "{engine}");
        }
    };
    write_template(&sandbox, "tokenizer_config.json", Value::Null);
    write_template(&sandbox, "chat_template.json", labelled("json"));
    expect("json:hi");
    write_template(&sandbox, "tokenizer_config.json", labelled("config"));
    expect("config:hi");
    sandbox.write("m/chat_template.jinja", labelled("jinja"));
    expect("jinja:hi");
}

#[test]
fn a_template_that_reads_only_lists_of_parts_gets_every_message() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "m");
    let parts = "{% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }};{% endif %}{% endfor %}";
    let either = "{% if turn.content is string %}{{ turn.content }};{% else %}";
    for turn in [
        parts.to_owned(),
        format!(
            "{{% if turn.role == 'system' %}}{parts}{{% else %}}{either}{parts}{{% endif %}}{{% endif %}}"
        ),
    ] {
        let template = format!("{{% for turn in messages %}}{turn}{{% endfor %}}");
        write_template(&sandbox, "tokenizer_config.json", template);
        assert_eq!(prompt(&sandbox, "candle"), "rule;hi;");
    }
}

#[test]
fn chat_template_json_is_downloaded_with_its_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "m");
    write_template(&sandbox, "tokenizer_config.json", Value::Null);
    write_template(&sandbox, "chat_template.json", "json:{{ messages[0].content }}");
    let (sandbox, _hub) = crate::mock_hub::connect(sandbox, "m");
    let ran = sandbox.run("run -hf o/r --prompt hi --dry-run -o json").exits(0);
    assert_eq!(ran.column("text"), ["json:hi"]);
}
