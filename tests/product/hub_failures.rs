//! Tests of what `-hf` does when the hub refuses a request, limits the rate or breaks off.

use llm_dyno::units::Sha256;

use crate::mock_hub::{COMMIT, Fault, MockHub, WEIGHTS, gguf_repository};
use crate::support::{Ran, Sandbox};

const NEXT_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";

/// Lists the ways in which the hub can refuse, each with the words that our message must have for
/// it.
fn refusals() -> [(Fault, &'static str); 6] {
    [
        (Fault::Status(401), "401"),
        (Fault::Status(403), "403"),
        (Fault::Status(404), "404"),
        (Fault::Status(429), "429"),
        (Fault::LoginPage, "login page"),
        // A rate limit stays in force for later requests, so it must come last.
        (Fault::RateLimit(300), "429"),
    ]
}

/// Replaces the hub's faults with this one, repeated more often than the client retries.
fn fail_always(hub: &MockHub, path: &'static str, fault: Fault) {
    hub.state.lock().unwrap().faults.clear();
    hub.inject(path, fault, 20);
}

#[track_caller]
fn assert_used_the_cache(sandbox: &Sandbox, ran: &Ran, cause: &str) {
    let manifest = &ran.json()["manifest"];
    assert_eq!(manifest["origin"]["revision"], COMMIT);
    assert_eq!(manifest["files"][0]["sha256"], Sha256::of(sandbox.read("m.gguf")).to_string());
    assert!(ran.stderr.contains(&format!("using the cached commit {COMMIT}")), "{ran:?}");
    assert!(ran.stderr.contains(cause) && !ran.stderr.contains("trying again"), "{ran:?}");
}

#[test]
fn a_cached_model_is_used_whatever_the_hub_answers() {
    let (sandbox, hub) = gguf_repository();
    sandbox.run("pull o/r").exits(0);
    for (fault, cause) in refusals() {
        fail_always(&hub, "/", fault);
        assert_used_the_cache(&sandbox, &sandbox.run("pull o/r -o json").exits(0), cause);
    }
    sandbox.run("bench -hf o/r -p 4 -n 0 -r 1 -t 1").exits(0);
}

#[test]
fn a_cached_model_is_used_when_only_the_download_of_a_newer_one_fails() {
    let (sandbox, hub) = gguf_repository();
    sandbox.run("pull o/r").exits(0);
    let mut state = hub.state.lock().unwrap();
    state.commit = NEXT_COMMIT;
    *state.files.get_mut(WEIGHTS).unwrap().last_mut().unwrap() ^= 1;
    drop(state);
    for (fault, cause) in refusals() {
        fail_always(&hub, "/resolve/", fault);
        assert_used_the_cache(&sandbox, &sandbox.run("pull o/r -o json").exits(0), cause);
    }
}

#[test]
fn a_cached_model_is_found_after_its_branch_has_moved_on() {
    let (sandbox, hub) = gguf_repository();
    sandbox.run("pull o/r").exits(0);
    hub.state.lock().unwrap().commit = NEXT_COMMIT;
    sandbox.run("pull o/r:Q8_0").exits(0);
    fail_always(&hub, "/", Fault::Status(403));
    assert_used_the_cache(&sandbox, &sandbox.run("pull o/r -o json").exits(0), "403");
    let offline = sandbox.run("pull o/r --offline -o json").exits(0);
    assert_used_the_cache(&sandbox, &offline, "offline");
    // When the user names a revision, no other cached revision is used instead.
    sandbox.run("pull o/r@main").refuses(&["403"]);
}

#[test]
fn neither_another_quant_nor_a_corrupt_file_is_used_instead() {
    let (sandbox, hub) = gguf_repository();
    let pulled = sandbox.run("pull o/r:Q8_0 -o json").exits(0).json();
    fail_always(&hub, "/", Fault::Status(403));
    sandbox.run("pull o/r:Q8_0").exits(0);
    sandbox.run("pull o/r").refuses(&["403"]);
    std::fs::write(pulled["path"].as_str().unwrap(), "GGUF").unwrap();
    sandbox.run("pull o/r:Q8_0").refuses(&["403"]);
}

#[test]
fn the_rate_limit_is_waited_out() {
    for path in ["/revision/", "/resolve/"] {
        let (sandbox, hub) = gguf_repository();
        hub.inject(path, Fault::RateLimit(3), 1);
        let ran = sandbox.run("pull o/r").exits(0);
        assert!(ran.stderr.contains("trying again in"), "{ran:?}");
        let attempts = hub.requests().iter().filter(|request| request.contains(path)).count();
        assert_eq!(attempts, 2, "{path}");
    }
}

#[test]
fn a_rate_limit_that_lasts_too_long_is_reported_with_its_time() {
    let (sandbox, hub) = gguf_repository();
    hub.inject("/", Fault::RateLimit(3600), 1);
    sandbox.run("pull o/r").refuses(&["429", "for another 3"]);
    assert_eq!(hub.requests().len(), 1);
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gets_further() {
    let (sandbox, hub) = gguf_repository();
    hub.inject("/resolve/", Fault::CutBody, 8);
    hub.inject("/resolve/", Fault::Stall, 1);
    let pulled = sandbox.run("pull o/r -o json").exits(0).json();
    assert!(std::fs::read(pulled["path"].as_str().unwrap()).unwrap() == sandbox.read("m.gguf"));
    let resumed = hub.requests().iter().filter(|request| request.contains("range:")).count();
    assert_eq!(resumed, 9);
}
