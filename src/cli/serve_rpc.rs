use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;

use super::Outcome;
use super::output::say;
use crate::engine;
use crate::system::default_threads;

/// Lend this machine's devices to `--rpc` on another
#[derive(clap::Args)]
#[command(after_help = "Example:
  llm-dyno serve-rpc --port 50052 &
  llm-dyno bench -m model.gguf --rpc 127.0.0.1:50052")]
pub struct ServeRpc {
    /// The address to listen on. The protocol has no authentication
    #[arg(short = 'H', long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST)]
    host: Ipv4Addr,
    #[arg(short, long, default_value_t = 50052, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Threads, for the CPU [default: the performance cores that this process may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=512))]
    threads: Option<u32>,
    /// The devices to lend [default: every GPU, or else the CPU]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,
    /// Accepted as on every command. It prints no results
    #[arg(short, long = "output", value_name = "FORMAT", value_parser = ["md", "json"])]
    _output: Option<String>,
}

impl ServeRpc {
    pub fn run(self) -> Result<Outcome> {
        let address = SocketAddrV4::new(self.host, self.port);
        if !self.host.is_loopback() {
            say(
                "warning",
                format!(
                    "whoever can reach {address} can run code as you; use it only on a network that you trust"
                ),
            );
        }
        say("note", format!("serving on {address}, to one client at a time"));
        match engine::serve_rpc(
            address,
            &self.device,
            self.threads.unwrap_or_else(default_threads),
        )? {}
    }
}
