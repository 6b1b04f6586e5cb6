#[global_allocator]
static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;

fn main() -> std::process::ExitCode {
    llm_dyno::internals::explain_panics();
    llm_dyno::cli::main()
}
