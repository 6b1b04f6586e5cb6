//! Tests of a model that is split over two RPC servers, called nodes, on loopback.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use llm_dyno::record::{Fill, Record};
use llm_dyno::telemetry::{self, Concern};
use llm_dyno::{EngineKind, Settings};
use serde_json::{Value, json};

use crate::support::{Ran, Sandbox, greedy, settings, tokens};
use crate::tiny;

struct Node {
    process: Child,
    address: String,
}

impl Node {
    fn start(sandbox: &Sandbox) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command =
            sandbox.command(&format!("serve-rpc -dev CPU -t 1 --port {}", address.port()));
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // Wait for a connection twice, because the node briefly opens its port as a check before it
        // really serves.
        for _ in 0..2 {
            std::thread::sleep(std::time::Duration::from_millis(50));
            while TcpStream::connect(address).is_err() {
                assert!(process.try_wait().unwrap().is_none(), "the node ended");
            }
        }
        Self { process, address: address.to_string() }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// Starts two nodes, and returns the flags that split a model of four layers evenly between them.
fn two_nodes() -> (Sandbox, [Node; 2], String) {
    let sandbox = Sandbox::new();
    sandbox.synth_from(
        &tiny::merged(tiny::config("llama"), json!({ "num_hidden_layers": 4 })),
        "F16",
        "m.gguf",
    );
    let nodes = [Node::start(&sandbox), Node::start(&sandbox)];
    let flags = format!(
        "-m m.gguf -t 1 -ts 1/1 -dev RPC0/RPC1 --rpc {},{}",
        nodes[0].address, nodes[1].address
    );
    (sandbox, nodes, flags)
}

#[test]
fn two_nodes_give_the_local_tokens() {
    // llama.cpp never forgets an RPC server, which would disturb the other tests in this process.
    // So this test starts the nodes, and runs itself again in a new process with `NODES` set.
    let Ok(nodes) = std::env::var("NODES") else {
        let (_sandbox, nodes, _) = two_nodes();
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone
            .arg("two_nodes_give_the_local_tokens")
            .env("NODES", format!("{},{}", nodes[0].address, nodes[1].address));
        let ran = Ran::from(alone.output().unwrap());
        return assert!(ran.stdout.contains("1 passed"), "{ran:?}");
    };
    let sandbox = Sandbox::new();
    sandbox.synth_from(
        &tiny::merged(tiny::config("llama"), json!({ "num_hidden_layers": 4 })),
        "F16",
        "m.gguf",
    );
    let local =
        greedy(sandbox.engine("m.gguf", &settings(EngineKind::Llama), 64).as_mut(), &tokens(20));
    let mut split: Settings = settings(EngineKind::Llama);
    split.load.rpc = nodes.split(',').map(String::from).collect();
    split.load.devices = Some(vec!["RPC0".into(), "RPC1".into()]);
    split.load.tensor_split = vec![1.0, 1.0];
    let mut engine = sandbox.engine("m.gguf", &split, 64);
    assert_eq!(Vec::from_iter(engine.effective().gpus().map(|node| node.layers)), [3, 2]);
    assert_eq!(greedy(engine.as_mut(), &tokens(20)), local);
}

#[test]
fn each_node_shows_its_bytes_and_none_its_address() {
    let (sandbox, _nodes, flags) = two_nodes();
    let rows = sandbox
        .run(&format!("bench {flags} -ngl 2,99 -p 0 -n 4 -d 100 -r 1 -o json"))
        .exits(0)
        .json();
    assert_eq!(rows[0]["backends"], "RPC,CPU");
    assert_eq!(rows[1]["backends"], "RPC");
    assert_eq!(rows[1]["fill"], "computed");
    // The first device is the CPU.
    let nodes = &rows[1]["placement"].as_array().unwrap()[1..];
    assert_eq!(nodes.len(), 2);
    for node in nodes {
        assert!(node["weights_bytes"].as_u64() > Some(0) && node["cache_bytes"].as_u64() > Some(0));
    }

    let memory =
        sandbox.run(&format!("memory {flags} -c 256 --resident -o json")).exits(0).json()[0].take();
    // A layer's cache takes 64 KiB. The CPU has no layer, the first node three and the second one.
    let devices = memory["devices"].as_array().unwrap();
    let caches = Vec::from_iter(devices.iter().map(|device| device["kv_bytes"].as_u64().unwrap()));
    assert_eq!(caches, [0, 3 << 16, 1 << 16]);
    assert_eq!(memory["kv_bytes"], json!(4 << 16));
    for record in sandbox.files("results") {
        assert!(!std::fs::read_to_string(record).unwrap().contains("127.0.0.1"));
    }
}

#[test]
fn a_killed_node_costs_its_rows() {
    let (sandbox, [_first, second], flags) = two_nodes();
    let mut command = sandbox.command(&format!(
        "bench {flags} -p 0 -n 4 -d 0,100,200 -r 1 --delay 1 --progress -o json"
    ));
    let mut sweep = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(sweep.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    drop(second);
    let errors = Ran::from(sweep.wait_with_output().unwrap()).exits(1).column("error");
    assert_eq!(errors[0], Value::Null);
    assert!(errors[2].as_str().unwrap().contains("RPC server"), "{errors:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_node_that_falls_silent_costs_the_rows_that_are_left() {
    let (sandbox, [_first, second], flags) = two_nodes();
    let mut command = sandbox.command(&format!(
        "bench {flags} -ngl 99,3 -p 0 -n 4 -d 0,100,200 -r 1 --delay 1 --progress -o json"
    ));
    let mut sweep = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(sweep.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    crate::processes::signal("STOP", second.process.id());
    crate::processes::wait_until("the sweep ends", || sweep.try_wait().unwrap());

    let errors = Ran::from(sweep.wait_with_output().unwrap()).exits(1).column("error");
    assert_eq!((errors.len(), &errors[0]), (6, &Value::Null));
    for error in &errors[2..] {
        let error = error.as_str().unwrap();
        assert!(error.contains("no progress") && error.contains("(node-1, node-2)"), "{error}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_server_that_never_answers_costs_its_rows_before_any_are_loaded() {
    let sandbox = Sandbox::with_model();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let mut command =
        sandbox.command(&format!("bench -m m.gguf -t 1 -p 1-20 -n 0 --rpc {address}"));
    let mut sweep = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    crate::processes::wait_until("the sweep ends", || sweep.try_wait().unwrap());
    let ran = Ran::from(sweep.wait_with_output().unwrap()).exits(1);
    assert_eq!(ran.stderr.matches("an RPC server (node-1) is not answering").count(), 20);
}

#[test]
fn the_gpu_check_runs_on_a_node_and_skips_what_it_cannot_read() {
    let sandbox = Sandbox::new();
    let node = Node::start(&sandbox);
    let ran =
        sandbox.run(&format!("gpu-check --rpc {} --layers 1 --pairs 1 -o json", node.address));
    let (mut statuses, mut evidence) = (ran.column("status"), ran.column("evidence"));
    let (fill_status, fill_evidence) = (statuses.pop().unwrap(), evidence.pop().unwrap());
    let for_each_row = ["ok", "skipped", "skipped"];
    assert_eq!(statuses, [&for_each_row[..], &for_each_row, &["skipped"; 2]].concat(), "{ran:?}");
    assert_eq!(evidence[0], "2 of 2 layers are on the device");

    // One pair of runs is no evidence for or against fast fill, whatever its ratio.
    let pattern = regex::regex!(r"^prefill rate \d+\.\d{3}, decode rate \d+\.\d{3}; too noisy");
    assert!(pattern.is_match(fill_evidence.as_str().unwrap()), "{ran:?}");
    assert_eq!((fill_status.as_str(), ran.code), (Some("skipped"), Some(0)));
}

#[test]
fn a_profile_over_nodes_waits_for_each_node_and_names_its_device() {
    let (sandbox, _nodes, flags) = two_nodes();
    let profile =
        sandbox.run(&format!("profile {flags} --budget 0 --by device -o json")).exits(0).json();
    assert_eq!((&profile["method"], &profile["max_tok_s"]), (&json!("synchronized"), &Value::Null));
    let devices = Vec::from_iter(
        crate::profile::kernels(&profile).filter_map(|kernel| kernel["device"].as_str()),
    );
    assert!(devices.contains(&"RPC0") && devices.contains(&"RPC1"), "{devices:?}");
}

#[test]
fn a_split_of_each_tensor_names_both_nodes() {
    let (sandbox, _nodes, flags) = two_nodes();
    let ran =
        sandbox.run(&format!("bench {flags} -sm tensor -fa 1 -p 8 -n 0 -r 1 -o json")).exits(0);
    let placement = ran.column("placement")[0].as_array().unwrap().clone();
    assert_eq!(Vec::from_iter(placement.iter().map(|it| &it["device"])), ["CPU", "RPC0", "RPC1"]);
    let allocated: u64 = placement.iter().map(|it| it["cache_bytes"].as_u64().unwrap()).sum();
    assert_eq!(placement[1]["cache_bytes"], allocated / 2);
    // This one is the forecast, which comes from a dry run.
    assert_eq!(ran.column("kv_bytes"), [allocated]);
}

#[test]
fn the_cpu_counts_as_a_back_end_when_it_holds_the_cache() {
    let (sandbox, _nodes, flags) = two_nodes();
    let ran = sandbox.run(&format!("bench {flags} -nkvo 0,1 -p 8 -n 0 -r 1 -o json")).exits(0);
    assert_eq!(ran.column("backends"), ["RPC", "RPC,CPU"]);
}

#[test]
fn fast_fill_is_used_on_a_node_only_if_its_check_has_passed() {
    let (sandbox, _nodes, flags) = two_nodes();
    let row = |depth: u32| {
        sandbox.run(&format!("bench {flags} -p 0 -n 2 -r 1 -d {depth} --results {depth}")).exits(0);
        Record::read(&sandbox.files(&depth.to_string())[0]).unwrap().rows.remove(0)
    };
    let shallow = row(512);
    assert_eq!((shallow.fill, shallow.fill_check), (Some(Fill::Computed), None));
    // Whether the check passes depends on how steady this machine is.
    let deep = row(4096);
    assert_eq!(deep.fill == Some(Fill::Fast), deep.fill_check.unwrap().is_passed);
}

#[test]
fn work_that_leaves_its_device_unasked_raises_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.synth_from(
        &tiny::merged(tiny::config("llama"), json!({ "num_hidden_layers": 6 })),
        "F16",
        "m.gguf",
    );
    let node = Node::start(&sandbox);
    sandbox
        .run(&format!("bench -m m.gguf -t 1 -p 8 -n 0 -r 1 -nkvo 0,1 --rpc {}", node.address))
        .exits(0);
    let mut record = Record::read(&sandbox.files("results")[0]).unwrap();
    let warns_of_fallback = |record: &Record| {
        let has = |row| {
            telemetry::warnings(record, row)
                .iter()
                .any(|warning| warning.kind == Concern::CpuFallback)
        };
        Vec::from_iter(record.rows.iter().map(has))
    };
    assert_eq!(warns_of_fallback(&record), [false, false]);
    // A node claims to support every kernel, so a real fallback cannot be provoked. Instead,
    // `-nkvo` has put attention on the CPU, and the record is edited to say that nobody asked for
    // that.
    record.rows[1].settings.no_kv_offload = false;
    record.rows[1].effective.as_mut().unwrap().placement[0].shares_layers = false;
    assert_eq!(warns_of_fallback(&record), [false, true]);
}
