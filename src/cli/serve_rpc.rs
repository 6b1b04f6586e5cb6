//! `llm-dyno serve-rpc`, which does the work of llama.cpp's rpc-server.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;

use super::outcome::Outcome;
use super::output::say;
use crate::engine;
use crate::system::default_threads;

/// Serve this machine's devices to `--rpc` on another machine, as llama.cpp's rpc-server does
#[derive(clap::Args)]
#[command(after_help = "Example:
  llm-dyno serve-rpc --port 50052 &
  llm-dyno bench -m model.gguf --rpc 127.0.0.1:50052")]
pub struct ServeRpc {
    /// The address to listen on. The protocol has no authentication
    #[arg(short = 'H', long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST)]
    host: Ipv4Addr,
    /// The port to listen on
    #[arg(short, long, default_value_t = 50052, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The number of threads when the CPU is served [default: the performance cores that this
    /// process may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=512))]
    threads: Option<u32>,
    /// The devices to serve [default: every GPU, or else the CPU]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,
    /// Has no effect, since this command prints no results. It is accepted because the other
    /// commands take it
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
        let threads = self.threads.unwrap_or_else(default_threads);
        // The server returns only with an error, so there is no success value to match.
        match engine::serve_rpc(address, &self.device, threads)? {}
    }
}
