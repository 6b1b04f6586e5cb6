//! Keeps tokens, user names and host names out of records, so that they can be published.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::{ModelInfo, Settings};
use crate::system::Identity;

/// Flags whose value is left out, as they are spelled after `llm-dyno` has normalized them.
const PRIVATE_FLAGS: [&str; 4] = ["--hf-token", "--rpc", "--prompt", "--system"];

pub struct Redactor {
    home: Option<String>,
    names: Vec<PrivateName>,
}

struct PrivateName {
    name: String,
    /// Matches the name as a word, with the characters before and after it as groups 1 and 2.
    as_word: Regex,
    mask: &'static str,
}

/// A name with many masks could stand for a great many originals, and only this many are tried.
const MOST_ORIGINALS: usize = 256;

impl Redactor {
    pub fn for_this_machine() -> &'static Self {
        static THIS: LazyLock<Redactor> = LazyLock::new(|| Redactor::new(Identity::detect()));
        &THIS
    }

    fn new(Identity { home, user_names: users, host_name: host }: Identity) -> Self {
        let hosts =
            host.iter().flat_map(|host| [host.as_str(), host.split('.').next().unwrap_or(host)]);
        let names = hosts
            .map(|host| (host, "HOST"))
            .chain(users.iter().map(|user| (user.as_str(), "USER")))
            .filter(|(name, _)| !name.is_empty())
            .filter_map(|(name, mask)| {
                let edge = r"[^\p{L}\p{N}]";
                let word = format!("(^|{edge}){}($|{edge})", regex::escape(name));
                Some(PrivateName { name: name.to_owned(), as_word: Regex::new(&word).ok()?, mask })
            });
        Self { home, names: names.collect() }
    }

    /// Shortens the home folder to `~`, and masks the names wherever else they stand as words.
    pub fn path(&self, path: &str) -> String {
        let mut path = path.to_owned();
        if let Some(home) = &self.home {
            let separator = std::path::MAIN_SEPARATOR;
            if let Some(rest) = path.strip_prefix(&format!("{home}{separator}")) {
                path = format!("~{separator}{rest}");
            }
        }
        for PrivateName { as_word, mask, .. } in &self.names {
            // Twice, since two matches can share the character between them.
            for _ in 0..2 {
                let masked = |around: &Captures| format!("{}{mask}{}", &around[1], &around[2]);
                path = as_word.replace_all(&path, masked).into_owned();
            }
        }
        path
    }

    /// The paths that [`Self::path`] may have turned into `masked` on this machine, apart from its
    /// `~`. The likeliest comes first, and `masked` itself last, since a path can really say `USER`.
    pub fn possible_originals(&self, masked: &str) -> Vec<String> {
        let mut originals = vec![String::new()];
        let mut copied_up_to = 0;
        for mask in regex::regex!("USER|HOST").find_iter(masked) {
            let mut choices = Vec::new();
            for private in self.names.iter().filter(|private| private.mask == mask.as_str()) {
                if !choices.contains(&private.name.as_str()) {
                    choices.push(private.name.as_str());
                }
            }
            choices.push(mask.as_str());

            let between = &masked[copied_up_to..mask.start()];
            let mut longer = Vec::new();
            for start in &originals {
                longer.extend(choices.iter().map(|choice| format!("{start}{between}{choice}")));
            }
            longer.truncate(MOST_ORIGINALS);
            originals = longer;
            copied_up_to = mask.end();
        }
        originals.into_iter().map(|start| start + &masked[copied_up_to..]).collect()
    }

    /// Redacts the words that look like paths. A user called `llama` must not change `-e llama`.
    pub fn text(&self, text: &str) -> String {
        let words = text.split_inclusive(char::is_whitespace);
        words.map(|word| self.argument(word)).collect()
    }

    fn argument(&self, argument: &str) -> String {
        let is_path = argument.contains(['/', '\\']) || argument.contains(".gguf");
        if is_path { self.path(argument) } else { argument.to_owned() }
    }

    /// The value of a result file's field, by llama-bench's name for it.
    pub fn setting(&self, key: &str, value: &str) -> String {
        match key {
            "model_filename" => self.path(value),
            // RPC servers stand in these as HOST:PORT.
            "gpu_info" | "devices" | "tensor_buft_overrides" => {
                regex::regex!(r"[\w.-]+:\d{2,5}\b").replace_all(value, "node").into()
            }
            _ => self.text(value),
        }
    }

    pub(super) fn model(&self, model: &ModelInfo) -> ModelInfo {
        ModelInfo { name: self.path(&model.name), ..model.clone() }
    }

    /// The settings with a placeholder for each RPC server.
    pub fn settings(settings: &Settings) -> Settings {
        let mut public = settings.clone();
        let overrides = public.load.tensor_overrides.iter_mut().map(|(_, buffer_type)| buffer_type);
        for text in public.load.rpc.iter_mut().chain(overrides) {
            *text = Self::servers(text, &settings.load.rpc);
        }
        public
    }

    /// Numbers the RPC servers in place of naming them.
    pub fn servers(text: &str, servers: &[String]) -> String {
        servers.iter().zip(1..).fold(text.to_owned(), |text, (server, number): (_, u32)| {
            text.replace(server, &format!("node-{number}"))
        })
    }

    pub fn command(&self, arguments: &[String]) -> Vec<String> {
        let (mut kept, mut hidden) = (Vec::new(), Vec::new());
        let mut arguments = arguments.iter().map(String::as_str);
        while let Some(argument) = arguments.next() {
            let (flag, value) = argument
                .split_once('=')
                .map_or((argument, None), |(flag, value)| (flag, Some(value)));
            if !PRIVATE_FLAGS.contains(&flag) {
                kept.push(argument);
            } else if let (Some(servers), "--rpc") = (value.or_else(|| arguments.next()), flag) {
                hidden.extend(servers.split(',').map(str::to_owned));
            }
        }
        kept.into_iter().map(|argument| self.argument(&Self::servers(argument, &hidden))).collect()
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn redactor() -> Redactor {
        Redactor::new(Identity {
            home: Some("/home/ada".into()),
            user_names: vec!["ada".into()],
            host_name: Some("rig.lan".into()),
        })
    }

    #[test]
    fn names_leave_paths_but_not_other_words() {
        assert_eq!(redactor().path("/home/ada/m.gguf"), "~/m.gguf");
        assert_eq!(
            redactor().path("/mnt/rig/ada/ada/ada_q4.gguf"),
            "/mnt/HOST/USER/USER/USER_q4.gguf"
        );
        assert_eq!(redactor().path("/home/adam/adapter.gguf"), "/home/adam/adapter.gguf");
        assert_eq!(redactor().text("the rig cannot read /home/ada/x"), "the rig cannot read ~/x");
    }

    #[test]
    fn a_masked_path_can_be_found_again() {
        for path in
            ["/mnt/rig/ada/ada_q4.gguf", "/rig.lan/USER/ada.gguf", "/USERS/m.gguf", "m.gguf"]
        {
            let originals = redactor().possible_originals(&redactor().path(path));
            assert!(originals.contains(&path.to_owned()), "{path}: {originals:?}");
        }
    }

    #[test]
    fn servers_leave_every_argument() {
        let given = ["--override-tensor", "exps=RPC0[box:1]", "--rpc", "box:1"];
        assert_eq!(redactor().command(&given.map(String::from)), [given[0], "exps=RPC0[node-1]"]);
    }

    #[test]
    fn tokens_leave_commands() {
        let given = ["bench", "--hf-token", "hf_a", "--hf-token=hf_b", "-m", "/home/ada/m.gguf"];
        assert_eq!(redactor().command(&given.map(String::from)), ["bench", "-m", "~/m.gguf"]);
    }
}
