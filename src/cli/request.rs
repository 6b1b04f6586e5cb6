//! The flags that say what `run` asks of a model.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::lists;
use crate::files;
use crate::formats::suite;
use crate::record::{Request, Samplers, Template, Workload};
use crate::study;
use crate::units::Tokens;

#[derive(clap::Args)]
#[command(next_help_heading = "Request")]
pub struct RequestFlags {
    /// The user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A file that holds it
    #[arg(short = 'f', long, value_name = "FILE")]
    prompt_file: Vec<PathBuf>,
    /// prose, code, copy or long [default: prose]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    workload: Vec<String>,
    /// A benchmark-result prompt suite. Flags override it
    #[arg(long, value_name = "FILE")]
    suite: Vec<PathBuf>,
    /// The system message [default: the template's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// on or off [default: the template's]
    #[arg(long, value_name = "MODE", value_parser = lists::flag)]
    thinking: Option<bool>,
    /// A Jinja template in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Feed the prompt as it is, without a template
    #[arg(long, conflicts_with_all = ["chat_template", "system", "thinking"])]
    raw: bool,
    /// The most tokens of output [default: 128]
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N")]
    n_gen: Option<u32>,
    /// Constrain the output to this schema, and validate it
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Start with this much of the prompt cached [default without N: all but its last token]
    #[arg(long, value_name = "N")]
    cached_prefix: Option<Option<u32>>,
    /// [default: 0, which is greedy]
    #[arg(long, visible_alias = "temperature", value_name = "T", help_heading = "Sampling")]
    temp: Option<f32>,
    /// [default: 0, which is off]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    top_k: Option<u32>,
    /// [default: 1, which is off]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    top_p: Option<f32>,
    /// [default: 0, which is off]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    min_p: Option<f32>,
    /// For every run [default: each run's number]
    #[arg(short, long, value_name = "N", help_heading = "Sampling")]
    seed: Option<u32>,
}

impl RequestFlags {
    /// Those that the flags name, or else `configured`, with the other flags applied.
    pub fn workloads(&self, configured: Vec<Workload>) -> Result<Vec<Workload>> {
        let prompts = self.prompt.iter().zip(1..).map(|(text, number): (_, u32)| {
            let name =
                if self.prompt.len() > 1 { format!("prompt {number}") } else { "prompt".into() };
            Ok(Workload::new(name, Request::new(text)))
        });
        let files = self.prompt_file.iter().map(|path| {
            Ok(Workload::new(path.display().to_string(), Request::new(files::read_prose(path)?)))
        });
        let built_in = self.workload.iter().map(|name| study::built_in(name));
        let suites = self.suite.iter().map(|path| suite::read(path));
        let named = prompts.chain(files).chain(built_in).chain(suites);
        let mut all = named.collect::<crate::error::Result<Vec<_>>>()?;
        let thinking =
            configured.first().and_then(|workload| workload.request.thinking).filter(|_| !self.raw);
        all.iter_mut().for_each(|it| it.request.thinking = it.request.thinking.or(thinking));
        if all.is_empty() {
            all = if configured.is_empty() { vec![study::built_in("prose")?] } else { configured };
        }

        let template = match &self.chat_template {
            Some(path) => Template::Given(files::read_text(path)?),
            None if self.raw => Template::None,
            None => Template::Own,
        };
        let schema = self.json_schema.as_deref().map(files::read_json).transpose()?;
        for Workload { name, request, acceptance } in &mut all {
            (request.template, request.json_schema) = (template.clone(), schema.clone());
            self.apply(request)?;
            request.validate().with_context(|| name.clone())?;
            // A lower -n is not the model's shortcoming.
            acceptance.least_output = acceptance.least_output.min(Some(request.max_tokens));
        }
        Ok(all)
    }

    fn apply(&self, request: &mut Request) -> Result<()> {
        let Samplers { temperature, top_k, top_p, min_p, seed } = request.samplers;
        request.samplers = Samplers {
            temperature: self.temp.unwrap_or(temperature),
            top_k: self.top_k.unwrap_or(top_k),
            top_p: self.top_p.unwrap_or(top_p),
            min_p: self.min_p.unwrap_or(min_p),
            seed: self.seed.or(seed),
        };
        let truncates = self.top_k.is_some() || self.top_p.or(self.min_p).is_some();
        ensure!(
            !(truncates && self.temp.is_none() && request.samplers.is_greedy()),
            "--top-k, --top-p and --min-p need --temp, since the default is greedy"
        );
        request.system = self.system.clone().or(request.system.take());
        request.thinking = self.thinking.or(request.thinking);
        request.max_tokens = self.n_gen.map_or(request.max_tokens, Tokens);
        if let Some(tokens) = self.cached_prefix {
            request.cached_prefix = Tokens(tokens.unwrap_or(u32::MAX));
        }
        Ok(())
    }
}
