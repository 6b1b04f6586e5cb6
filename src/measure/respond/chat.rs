//! From a request to the text that the model is fed.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::json;

use crate::error::{Error, Result};
use crate::record::{Request, Template};

const NAME: &str = "chat template";
/// Instructions. Real templates take some hundreds for one exchange.
const FUEL: u64 = 10_000_000;
/// Texts that no template holds, to tell whether it passes its input on.
const PROMPT_MARK: &str = "7f3a9c51e2";
const SYSTEM_MARK: &str = "b84d06e7c3";

/// The form of a message's content.
#[derive(Clone, Copy)]
enum Content {
    Text,
    /// A list of typed parts, which is all that some templates of multimodal models read.
    Parts,
}

/// A compiled template, set up as Hugging Face's `transformers` sets Jinja up.
pub struct Chat {
    /// Absent for a raw prompt.
    environment: Option<Environment<'static>>,
    bounds: (String, String),
    content: Content,
}

fn broken(cause: minijinja::Error) -> Error {
    Error::Unsupported(format!("the chat template fails: {cause}"))
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    // These tags mark the assistant's part for training, and render as their content.
    let tags = regex::regex!(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
    let source = tags.replace_all(source, |tag: &regex::Captures| {
        format!("{}{}{}", &tag[1], if tag[1].ends_with("end") { "if" } else { "if true" }, &tag[2])
    });
    // Jinja reads every kind of line end as a line feed.
    environment.add_template_owned(NAME, crate::files::with_line_feeds(source.into_owned()))?;
    Ok(environment)
}

impl Chat {
    /// `own` is the model's template, and `bounds` the texts of its first and last tokens.
    pub fn new(template: &Template, own: Option<String>, bounds: (String, String)) -> Result<Self> {
        let source = match template {
            Template::None => None,
            Template::Given(source) => Some(source.clone()),
            Template::Own => Some(own.ok_or_else(|| {
                Error::Unsupported(
                    "the model has no chat template; give --chat-template FILE, or --raw".into(),
                )
            })?),
        };
        let environment = source.map(|source| compile(&source)).transpose().map_err(broken)?;
        let mut chat = Self { environment, bounds, content: Content::Text };
        if chat.marks_kept(Content::Parts) > chat.marks_kept(Content::Text) {
            chat.content = Content::Parts;
        }
        Ok(chat)
    }

    /// How many messages come through, in a request without a system message and one with it.
    fn marks_kept(&self, content: Content) -> usize {
        let mut kept = 0;
        for system in [None, Some(SYSTEM_MARK.to_owned())] {
            let request = Request { system, ..Request::new(PROMPT_MARK) };
            let text = self.render_as(&request, content).unwrap_or_default();
            kept +=
                usize::from(text.contains(PROMPT_MARK)) + usize::from(text.contains(SYSTEM_MARK));
        }
        kept
    }

    pub fn render(&self, request: &Request) -> Result<String> {
        self.render_as(request, self.content)
    }

    fn render_as(&self, request: &Request, content: Content) -> Result<String> {
        let Some(environment) = &self.environment else { return Ok(request.prompt.clone()) };
        let mut messages = Vec::new();
        for (role, text) in [("system", request.system.as_ref()), ("user", Some(&request.prompt))] {
            let Some(text) = text else { continue };
            let content = match content {
                Content::Text => json!(text),
                Content::Parts => json!([{ "type": "text", "text": text }]),
            };
            messages.push(json!({ "role": role, "content": content }));
        }
        let mut context = json!({
            "messages": messages,
            "add_generation_prompt": true,
            "tools": null,
            "documents": null,
            "bos_token": self.bounds.0,
            "eos_token": self.bounds.1,
        });
        if let Some(thinks) = request.thinking {
            context["enable_thinking"] = thinks.into();
        }
        let template = environment.get_template(NAME).map_err(broken)?;
        template.render(Value::from(Serde(context))).map_err(broken)
    }

    /// Refuses a template that ignores its input, such as a template's name in place of its source.
    pub fn check(&self, request: &Request) -> Result<()> {
        let marked = self.render(&Request { prompt: PROMPT_MARK.into(), ..request.clone() })?;
        let problem = || Error::Unsupported("the chat template leaves the prompt out".into());
        marked.contains(PROMPT_MARK).then_some(()).ok_or_else(problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let request = Request {
            system: Some(" Be brief. ".into()),
            thinking: Some(false),
            ..Request::new("{{ 1 < 2 }}")
        };
        let chat = Chat::new(&Template::Own, Some(source.into()), ("<s>".into(), "</s>".into()))?;
        chat.check(&request).and_then(|()| chat.render(&request))
    }

    #[test]
    fn blocks_methods_and_variables_behave_as_in_python() {
        let source = "{{ bos_token }}\r\n  {% for turn in messages[::-1] %}\n\
            {% generation %}{{ turn.role.upper() }}:{{ turn['content'].strip() }};{% endgeneration %}\n\
            {% endfor %}\n{% if enable_thinking is false and tools is not iterable %}quiet{% endif %}\n";
        assert_eq!(render(source).unwrap(), "<s>\nUSER:{{ 1 < 2 }};SYSTEM:Be brief.;quiet");
    }

    #[test]
    fn a_template_that_cannot_work_says_why() {
        for (source, reason) in [
            ("{% for %}", "syntax error"),
            ("{{ raise_exception('no system role') }}", "no system role"),
            ("chatml", "leaves the prompt out"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "fuel",
            ),
        ] {
            let error = render(source).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
