//! Fuzzes tiny result files, in which most mutations hit a number that is really read.

use super::document::Document;

/// Each seed holds one result: llama-bench's JSON, CSV and table, llama-batched-bench's table, and
/// text copied from a web page of local-ai-registry, a public collection of benchmark results.
const SEEDS: [&str; 5] = [
    "[\n{\"n_prompt\": 8, \"n_gen\": 0, \"avg_ts\": 4.0, \"avg_ns\": 2e9, \"samples_ns\": [2e9], \"model_type\": \"é Q4_0\"},\n",
    "model_type;n_prompt;n_gen;avg_ns;avg_ts\nx;8;0;2E+09;4,0\n",
    "| model | size | test | t/s |\n|-|-|-|-|\n| a | 1.5 GiB | pp8+tg2 @ d3 | 4.0 ± 1 |\nbuild: a (1)\n",
    "main: n_batch = 2\n| PP | TG | B | S_PP t/s | S_TG t/s |\n| 1 | 2 | 3 | 4 | 5 |\n",
    "schema version: local-ai-registry/v1\nRecipe: r\nConcurrency\tContext\tDecode\n1\t8,192\t3\n",
];

#[test]
fn rates_that_are_read_are_finite_and_not_negative() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for seed in SEEDS {
        crate::fuzzer::survives(file.path(), &[seed], || {
            let Ok(document) = Document::read_and_check(file.path()) else { return false };
            for entry in &document.entries {
                for rate in [entry.prefill, entry.decode, entry.combined].iter().flatten() {
                    assert!(rate.mean.is_finite() && rate.mean >= 0.0, "{rate:?}");
                }
            }
            document.entries.len() == 1
        });
    }
}
