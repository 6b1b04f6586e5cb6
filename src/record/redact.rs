//! Keeps access tokens, user names and host names out of records, so that they can be published.

use std::path::MAIN_SEPARATOR;
use std::sync::LazyLock;

use regex::{Captures, Regex, regex};

use super::model::ModelInfo;
use super::settings::Settings;
use crate::system::Identity;

/// These flags are left out of a stored command, together with their values. The command line has
/// already replaced their short forms with these long ones.
const PRIVATE_FLAGS: [&str; 4] = ["--hf-token", "--rpc", "--prompt", "--system"];

/// The most paths that [`Redactor::possible_originals`] returns. Without a limit, their number
/// would grow exponentially with the number of placeholders.
const MOST_ORIGINALS: usize = 256;

/// Replaces the home folder with `~`, the user's name with `USER` and the host's name with `HOST`.
pub struct Redactor {
    home: Option<String>,
    names: Vec<PrivateName>,
}

/// A name that must not be published.
struct PrivateName {
    name: String,
    /// Matches the name as a whole word. The characters before and after it are groups 1 and 2.
    whole_word: Regex,
    /// The text that replaces the name: `USER` or `HOST`.
    placeholder: &'static str,
}

impl PrivateName {
    fn new(name: &str, placeholder: &'static str) -> Option<Self> {
        if name.is_empty() {
            return None;
        }
        // A word ends at anything but a letter or a digit. `\b` would miss `ada` in `ada_q4.gguf`.
        let boundary = r"[^\p{L}\p{N}]";
        let pattern = format!("(^|{boundary}){}($|{boundary})", regex::escape(name));
        Some(Self { name: name.to_owned(), whole_word: Regex::new(&pattern).ok()?, placeholder })
    }

    fn replace_in(&self, text: &str) -> String {
        let replacement =
            |found: &Captures| format!("{}{}{}", &found[1], self.placeholder, &found[2]);
        // In `/ada/ada/`, the first match uses up the slash that the second needs. Replacing twice
        // finds both.
        let once = self.whole_word.replace_all(text, replacement);
        self.whole_word.replace_all(&once, replacement).into_owned()
    }
}

impl Redactor {
    pub fn for_this_machine() -> &'static Self {
        static REDACTOR: LazyLock<Redactor> = LazyLock::new(|| Redactor::new(Identity::detect()));
        &REDACTOR
    }

    fn new(identity: Identity) -> Self {
        let mut names = Vec::new();
        if let Some(host_name) = &identity.host_name {
            // The full name goes first, so that no domain is left behind the placeholder.
            names.extend(PrivateName::new(host_name, "HOST"));
            if let Some((without_domain, _)) = host_name.split_once('.') {
                names.extend(PrivateName::new(without_domain, "HOST"));
            }
        }
        for user_name in &identity.user_names {
            names.extend(PrivateName::new(user_name, "USER"));
        }
        Self { home: identity.home, names }
    }

    /// Shortens the home folder to `~`, and replaces the private names wherever else they stand as
    /// whole words.
    pub fn path(&self, path: &str) -> String {
        let mut path = path.to_owned();
        if let Some(home) = &self.home
            && let Some(in_home) = path.strip_prefix(&format!("{home}{MAIN_SEPARATOR}"))
        {
            path = format!("~{MAIN_SEPARATOR}{in_home}");
        }
        for name in &self.names {
            path = name.replace_in(&path);
        }
        path
    }

    /// Lists the paths that [`Self::path`] could have turned into `redacted` on this machine, so
    /// that the model of a stored record can be found again. The likeliest comes first. A leading
    /// `~` is not expanded.
    pub fn possible_originals(&self, redacted: &str) -> Vec<String> {
        // These are the possible originals of `redacted[..done]`.
        let mut originals = vec![String::new()];
        let mut done = 0;
        for placeholder in regex!("USER|HOST").find_iter(redacted) {
            let unchanged = &redacted[done..placeholder.start()];
            let names = self.names_behind(placeholder.as_str());
            let mut longer = Vec::new();
            for start in &originals {
                for name in &names {
                    longer.push(format!("{start}{unchanged}{name}"));
                }
            }
            longer.truncate(MOST_ORIGINALS);
            originals = longer;
            done = placeholder.end();
        }
        originals.into_iter().map(|start| start + &redacted[done..]).collect()
    }

    /// Lists what a placeholder can stand for. The last entry is the placeholder itself, since a
    /// path can really contain the word `USER`.
    fn names_behind<'a>(&'a self, placeholder: &'a str) -> Vec<&'a str> {
        let mut names = Vec::new();
        for private in &self.names {
            if private.placeholder == placeholder && !names.contains(&private.name.as_str()) {
                names.push(private.name.as_str());
            }
        }
        names.push(placeholder);
        names
    }

    /// Redacts the words of a text that look like paths. Other words stay, so that for a user who
    /// is called `llama`, the flag `-e llama` does not turn into `-e USER`.
    pub fn text(&self, text: &str) -> String {
        let words = text.split_inclusive(char::is_whitespace);
        words.map(|word| self.redact_if_path(word)).collect()
    }

    fn redact_if_path(&self, word: &str) -> String {
        let is_path = word.contains(['/', '\\']) || word.contains(".gguf");
        if is_path { self.path(word) } else { word.to_owned() }
    }

    /// Redacts the value of a field in a result file. `key` is llama-bench's name for the field.
    pub fn setting(&self, key: &str, value: &str) -> String {
        match key {
            "model_filename" => self.path(value),
            // These fields name RPC servers, in the form `host:port`.
            "gpu_info" | "devices" | "tensor_buft_overrides" => {
                regex!(r"[\w.-]+:\d{2,5}\b").replace_all(value, "node").into()
            }
            _ => self.text(value),
        }
    }

    pub(super) fn model(&self, model: &ModelInfo) -> ModelInfo {
        ModelInfo { name: self.path(&model.name), ..model.clone() }
    }

    /// Returns the settings with a placeholder in place of each RPC server's address.
    pub fn settings(settings: &Settings) -> Settings {
        let addresses = &settings.load.rpc;
        let mut redacted = settings.clone();
        for address in &mut redacted.load.rpc {
            *address = Self::servers(address, addresses);
        }
        // The buffer type of an RPC server has its address in it, as in `RPC0[host:port]`.
        for (_pattern, buffer_type) in &mut redacted.load.tensor_overrides {
            *buffer_type = Self::servers(buffer_type, addresses);
        }
        redacted
    }

    /// Replaces these addresses of RPC servers in `text` with `node-1`, `node-2` and so on.
    pub fn servers(text: &str, addresses: &[String]) -> String {
        let mut text = text.to_owned();
        for (index, address) in addresses.iter().enumerate() {
            text = text.replace(address, &format!("node-{}", index + 1));
        }
        text
    }

    /// Removes the [`PRIVATE_FLAGS`] from a command line, and redacts the other arguments.
    pub fn command(&self, arguments: &[String]) -> Vec<String> {
        let mut kept = Vec::new();
        let mut rpc_addresses = Vec::new();
        let mut arguments = arguments.iter().map(String::as_str);
        while let Some(argument) = arguments.next() {
            let (flag, attached_value) = match argument.split_once('=') {
                Some((flag, value)) => (flag, Some(value)),
                None => (argument, None),
            };
            if !PRIVATE_FLAGS.contains(&flag) {
                kept.push(argument);
                continue;
            }
            // Unless the value is attached with `=`, it is the next argument, which is dropped too.
            let value = attached_value.or_else(|| arguments.next());
            if flag == "--rpc"
                && let Some(list) = value
            {
                rpc_addresses.extend(list.split(',').map(str::to_owned));
            }
        }

        let mut redacted = Vec::new();
        for argument in kept {
            redacted.push(self.redact_if_path(&Self::servers(argument, &rpc_addresses)));
        }
        redacted
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn redactor() -> Redactor {
        Redactor::new(Identity {
            home: Some("/home/ada".into()),
            user_names: vec!["ada".into()],
            host_name: Some("lab.lan".into()),
        })
    }

    #[test]
    fn names_are_removed_from_paths_but_not_from_other_words() {
        assert_eq!(redactor().path("/home/ada/m.gguf"), "~/m.gguf");
        assert_eq!(
            redactor().path("/mnt/lab/ada/ada/ada_q4.gguf"),
            "/mnt/HOST/USER/USER/USER_q4.gguf"
        );
        assert_eq!(redactor().path("/home/adam/adapter.gguf"), "/home/adam/adapter.gguf");
        assert_eq!(redactor().text("the lab cannot read /home/ada/x"), "the lab cannot read ~/x");
    }

    #[test]
    fn a_redacted_path_can_be_found_again() {
        for path in
            ["/mnt/lab/ada/ada_q4.gguf", "/lab.lan/USER/ada.gguf", "/USERS/m.gguf", "m.gguf"]
        {
            let originals = redactor().possible_originals(&redactor().path(path));
            assert!(originals.contains(&path.to_owned()), "{path}: {originals:?}");
        }
    }

    #[test]
    fn servers_are_removed_from_every_argument() {
        let given = ["--override-tensor", "exps=RPC0[box:1]", "--rpc", "box:1"];
        assert_eq!(redactor().command(&given.map(String::from)), [given[0], "exps=RPC0[node-1]"]);
    }

    #[test]
    fn access_tokens_are_removed_from_commands() {
        let given = ["bench", "--hf-token", "hf_a", "--hf-token=hf_b", "-m", "/home/ada/m.gguf"];
        assert_eq!(redactor().command(&given.map(String::from)), ["bench", "-m", "~/m.gguf"]);
    }
}
