//! The CPU's name and the vector instructions that it offers.

use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// Returns the name that the maker gave the CPU, such as `AMD Ryzen 9 7950X`.
pub fn cpu_name() -> Option<String> {
    // This lists the CPUs without measuring their load or their frequency.
    let only_names = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(only_names);
    Some(system.cpus().first()?.brand().trim().to_owned())
}

/// Lists the instruction sets that this CPU offers and that matter to an engine's speed. They have
/// the names that llama.cpp prints, so that they can be compared with those of a build.
pub fn vector_instructions() -> Vec<String> {
    #[cfg(target_arch = "x86_64")]
    let candidates = [
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("AVX_VNNI", is_x86_feature_detected!("avxvnni")),
        ("AVX512", is_x86_feature_detected!("avx512f")),
        ("AVX512_VNNI", is_x86_feature_detected!("avx512vnni")),
    ];
    #[cfg(target_arch = "aarch64")]
    let candidates = [
        ("DOTPROD", std::arch::is_aarch64_feature_detected!("dotprod")),
        ("MATMUL_INT8", std::arch::is_aarch64_feature_detected!("i8mm")),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let candidates: [(&str, bool); 0] = [];

    let mut offered = Vec::new();
    for (name, is_offered) in candidates {
        if is_offered {
            offered.push(name.to_owned());
        }
    }
    offered
}
