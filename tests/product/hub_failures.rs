//! What `-hf` does when the hub refuses, limits or breaks off.

use llm_dyno::units::Sha256;

use crate::stand_in::{COMMIT, StandIn, Trouble, WEIGHTS, gguf_repository};
use crate::support::{Ran, Sandbox};

const NEXT_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";

/// Each trouble, and the words by which a message names it.
fn refusals() -> [(Trouble, &'static str); 6] {
    [
        (Trouble::Status(401), "401"),
        (Trouble::Status(403), "403"),
        (Trouble::Status(404), "404"),
        (Trouble::Status(429), "429"),
        (Trouble::LoginPage, "login page"),
        // This one lasts, so it comes last.
        (Trouble::RateLimit(300), "429"),
    ]
}

fn suffer_only(hub: &StandIn, path: &'static str, trouble: Trouble) {
    hub.state.lock().unwrap().troubles.clear();
    hub.suffer(path, trouble, 20);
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
    for (trouble, cause) in refusals() {
        suffer_only(&hub, "/", trouble);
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
    for (trouble, cause) in refusals() {
        suffer_only(&hub, "/resolve/", trouble);
        assert_used_the_cache(&sandbox, &sandbox.run("pull o/r -o json").exits(0), cause);
    }
}

#[test]
fn a_cached_model_is_found_after_its_branch_has_moved_on() {
    let (sandbox, hub) = gguf_repository();
    sandbox.run("pull o/r").exits(0);
    hub.state.lock().unwrap().commit = NEXT_COMMIT;
    sandbox.run("pull o/r:Q8_0").exits(0);
    suffer_only(&hub, "/", Trouble::Status(403));
    assert_used_the_cache(&sandbox, &sandbox.run("pull o/r -o json").exits(0), "403");
    let offline = sandbox.run("pull o/r --offline -o json").exits(0);
    assert_used_the_cache(&sandbox, &offline, "offline");
    // A revision that was named gets no other in its place.
    sandbox.run("pull o/r@main").refuses(&["403"]);
}

#[test]
fn neither_another_quant_nor_a_damaged_file_stands_in() {
    let (sandbox, hub) = gguf_repository();
    let pulled = sandbox.run("pull o/r:Q8_0 -o json").exits(0).json();
    suffer_only(&hub, "/", Trouble::Status(403));
    sandbox.run("pull o/r:Q8_0").exits(0);
    sandbox.run("pull o/r").refuses(&["403"]);
    std::fs::write(pulled["path"].as_str().unwrap(), "GGUF").unwrap();
    sandbox.run("pull o/r:Q8_0").refuses(&["403"]);
}

#[test]
fn the_rate_limit_is_waited_out() {
    for path in ["/revision/", "/resolve/"] {
        let (sandbox, hub) = gguf_repository();
        hub.suffer(path, Trouble::RateLimit(3), 1);
        let ran = sandbox.run("pull o/r").exits(0);
        assert!(ran.stderr.contains("trying again in"), "{ran:?}");
        let attempts = hub.requests().iter().filter(|request| request.contains(path)).count();
        assert_eq!(attempts, 2, "{path}");
    }
}

#[test]
fn a_rate_limit_that_lasts_too_long_is_reported_with_its_time() {
    let (sandbox, hub) = gguf_repository();
    hub.suffer("/", Trouble::RateLimit(3600), 1);
    sandbox.run("pull o/r").refuses(&["429", "for another 3"]);
    assert_eq!(hub.requests().len(), 1);
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gets_further() {
    let (sandbox, hub) = gguf_repository();
    hub.suffer("/resolve/", Trouble::CutBody, 8);
    hub.suffer("/resolve/", Trouble::Stall, 1);
    let pulled = sandbox.run("pull o/r -o json").exits(0).json();
    assert!(std::fs::read(pulled["path"].as_str().unwrap()).unwrap() == sandbox.read("m.gguf"));
    let resumed = hub.requests().iter().filter(|request| request.contains("range:")).count();
    assert_eq!(resumed, 9);
}
