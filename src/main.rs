mod cli;

#[global_allocator]
static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;

fn main() -> std::process::ExitCode {
    cli::main()
}
