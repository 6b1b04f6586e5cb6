//! The flags that describe the requests of `run`: the prompts, the chat template and the sampling.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::values;
use crate::files;
use crate::formats::suite;
use crate::record::{Request, Samplers, Template, Workload};
use crate::study;
use crate::units::Tokens;

#[derive(clap::Args)]
#[command(next_help_heading = "Request")]
pub struct RequestFlags {
    /// The user's message. Repeat the flag to time several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Read the user's message from this file
    #[arg(short = 'f', long, value_name = "FILE")]
    prompt_file: Vec<PathBuf>,
    /// Use built-in prompts: prose, code, copy (repeat a given list) or long (about 2,000 tokens)
    /// [default: prose]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    workload: Vec<String>,
    /// Read the prompt and sampling from a prompt suite in the benchmark-result format. Other flags
    /// override it
    #[arg(long, value_name = "FILE")]
    suite: Vec<PathBuf>,
    /// The system message [default: whatever the chat template supplies]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Turn a reasoning model's thinking on or off [default: whatever the chat template does]
    #[arg(long, value_name = "MODE", value_parser = values::boolean)]
    thinking: Option<bool>,
    /// Use the Jinja chat template in this file instead of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Feed the prompt as it is, without a chat template
    #[arg(long, conflicts_with_all = ["chat_template", "system", "thinking"])]
    raw: bool,
    /// The most tokens to generate [default: 128]
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N")]
    n_gen: Option<u32>,
    /// Constrain the output to the JSON schema in this file, and validate it
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Put the first N tokens of the prompt in the KV cache before timing starts. Without N, all
    /// but its last token
    #[arg(long, value_name = "N")]
    cached_prefix: Option<Option<u32>>,
    /// The sampling temperature [default: 0, which is greedy]
    #[arg(long, visible_alias = "temperature", value_name = "T", help_heading = "Sampling")]
    temp: Option<f32>,
    /// Top-k sampling [default: 0, which is off]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    top_k: Option<u32>,
    /// Top-p sampling [default: 1, which is off]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    top_p: Option<f32>,
    /// Min-p sampling [default: 0, which is off]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    min_p: Option<f32>,
    /// Use this random seed for every run [default: the nth run has the seed n]
    #[arg(short, long, value_name = "N", help_heading = "Sampling")]
    seed: Option<u32>,
}

impl RequestFlags {
    /// Lists the workloads (named requests) to run, with the template and sampling flags applied.
    /// `from_config` holds the workloads of `run --config`, which are run only if no flag names a
    /// prompt.
    pub fn workloads(&self, from_config: Vec<Workload>) -> Result<Vec<Workload>> {
        let mut workloads = self.named_workloads()?;
        if workloads.is_empty() {
            workloads =
                if from_config.is_empty() { vec![study::built_in("prose")?] } else { from_config };
        } else if let Some(configured) = from_config.first()
            && !self.raw
        {
            // A config turns thinking on or off for its whole server, so that also holds for the
            // prompts that replace its own. `--raw` is exempt, because thinking is a variable of
            // the chat template, and a request that sets it without a template is refused.
            for workload in &mut workloads {
                let request = &mut workload.request;
                request.thinking = request.thinking.or(configured.request.thinking);
            }
        }

        let template = match &self.chat_template {
            Some(path) => Template::Given(files::read_text(path)?),
            None if self.raw => Template::None,
            None => Template::Own,
        };
        let schema = self.json_schema.as_deref().map(files::read_json).transpose()?;
        for Workload { name, request, acceptance } in &mut workloads {
            request.template = template.clone();
            request.json_schema = schema.clone();
            self.apply(request)?;
            request.validate().with_context(|| name.clone())?;
            // A suite may demand more output than `-n` allows. That must not fail the run.
            if let Some(least_output) = &mut acceptance.least_output {
                *least_output = request.max_tokens.min(*least_output);
            }
        }
        Ok(workloads)
    }

    /// Lists the workloads of `--prompt`, `-f`, `--workload` and `--suite`, in that order.
    fn named_workloads(&self) -> Result<Vec<Workload>> {
        let mut workloads = Vec::new();
        for (index, text) in self.prompt.iter().enumerate() {
            let name = match self.prompt.len() {
                1 => "prompt".to_owned(),
                _ => format!("prompt {}", index + 1),
            };
            workloads.push(Workload::new(name, Request::new(text)));
        }
        for path in &self.prompt_file {
            let request = Request::new(files::read_prose(path)?);
            workloads.push(Workload::new(path.display().to_string(), request));
        }
        for name in &self.workload {
            workloads.push(study::built_in(name)?);
        }
        for path in &self.suite {
            workloads.push(suite::read(path)?);
        }
        Ok(workloads)
    }

    /// Overrides those fields of the request for which a flag was given.
    fn apply(&self, request: &mut Request) -> Result<()> {
        let Samplers { temperature, top_k, top_p, min_p, seed } = request.samplers;
        request.samplers = Samplers {
            temperature: self.temp.unwrap_or(temperature),
            top_k: self.top_k.unwrap_or(top_k),
            top_p: self.top_p.unwrap_or(top_p),
            min_p: self.min_p.unwrap_or(min_p),
            seed: self.seed.or(seed),
        };
        let filters_tokens = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let is_greedy_by_default = self.temp.is_none() && request.samplers.is_greedy();
        ensure!(
            !(filters_tokens && is_greedy_by_default),
            "--top-k, --top-p and --min-p need --temp, since the default is greedy"
        );
        request.system = self.system.clone().or(request.system.take());
        request.thinking = self.thinking.or(request.thinking);
        request.max_tokens = self.n_gen.map_or(request.max_tokens, Tokens);
        if let Some(tokens) = self.cached_prefix {
            // A prefix that is too long is later shortened to all but the prompt's last token.
            request.cached_prefix = Tokens(tokens.unwrap_or(u32::MAX));
        }
        Ok(())
    }
}
