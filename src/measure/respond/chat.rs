//! Applies a model's Jinja chat template to a request, which gives the text that the model is fed.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::json;

use crate::error::{Error, Result};
use crate::record::{Request, Template};

/// minijinja stores templates by name, and shows that name in its errors.
const TEMPLATE_NAME: &str = "chat template";
/// minijinja stops a template after this many instructions, which it calls fuel, so that an endless
/// loop cannot hang the program. Real templates take a few hundred for one exchange.
const MAX_INSTRUCTIONS: u64 = 10_000_000;
/// No template contains these arbitrary texts. So if one is given as a message and appears in the
/// output, the template has passed that message on.
const PROMPT_MARKER: &str = "7f3a9c51e2";
const SYSTEM_MARKER: &str = "b84d06e7c3";

/// The form in which a message's `content` is given to the template.
#[derive(Clone, Copy)]
enum ContentForm {
    /// The content is a plain string.
    Text,
    /// The content is a list, `[{"type": "text", "text": ...}]`. The templates of some multimodal
    /// models read only this form.
    Parts,
}

/// The texts of the model's beginning-of-sequence and end-of-sequence tokens.
pub struct SpecialTokens {
    pub bos: String,
    pub eos: String,
}

/// A compiled chat template.
pub struct ChatTemplate {
    /// This is `None` with `--raw`, which feeds the prompt as it is.
    environment: Option<Environment<'static>>,
    special_tokens: SpecialTokens,
    content_form: ContentForm,
}

fn template_fails(cause: minijinja::Error) -> Error {
    Error::Unsupported(format!("the chat template fails: {cause}"))
}

/// Makes the error with which a function that a template has called stops that template.
fn jinja_error(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Chat templates are written for Python's Jinja as Hugging Face's `transformers` sets it up, so this
/// gives minijinja the same options and functions.
fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    // This adds the methods of Python's strings and dicts, such as `strip`.
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // minijinja can iterate over `none`, and Python cannot.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment
        .add_function("raise_exception", |message: String| Err::<(), _>(jinja_error(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(jinja_error)
    });
    // Python's Jinja reads every kind of line ending as a line feed.
    let source = crate::files::with_line_feeds(replace_generation_tags(source));
    environment.add_template_owned(TEMPLATE_NAME, source)?;
    Ok(environment)
}

/// `transformers` adds the tags `{% generation %}` and `{% endgeneration %}`, which mark the
/// assistant's text for training and otherwise do nothing. minijinja does not know them, so they
/// become `{% if true %}` and `{% endif %}`. Any `-` or `+` that controls whitespace is kept.
fn replace_generation_tags(source: &str) -> String {
    let opening = regex::regex!(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})");
    let closing = regex::regex!(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})");
    let source = opening.replace_all(source, "${1}if true${2}");
    closing.replace_all(&source, "${1}endif${2}").into_owned()
}

impl ChatTemplate {
    /// `choice` says which template the request wants, and `model_template` is the model's own.
    pub fn new(
        choice: &Template,
        model_template: Option<String>,
        special_tokens: SpecialTokens,
    ) -> Result<Self> {
        let environment = match choice {
            Template::None => None,
            Template::Given(source) => Some(compile(source).map_err(template_fails)?),
            Template::Own => {
                let Some(source) = model_template else {
                    return Err(Error::Unsupported(
                        "the model has no chat template; give --chat-template FILE, or --raw"
                            .into(),
                    ));
                };
                Some(compile(&source).map_err(template_fails)?)
            }
        };
        // A template does not declare which form of content it reads, so both forms are tried.
        let mut template = Self { environment, special_tokens, content_form: ContentForm::Text };
        if template.messages_kept(ContentForm::Parts) > template.messages_kept(ContentForm::Text) {
            template.content_form = ContentForm::Parts;
        }
        Ok(template)
    }

    /// Renders two trial requests, one without a system message and one with it, and counts the
    /// messages that appear in the outputs.
    fn messages_kept(&self, form: ContentForm) -> usize {
        let mut kept = 0;
        for system in [None, Some(SYSTEM_MARKER.to_owned())] {
            let request = Request { system, ..Request::new(PROMPT_MARKER) };
            let text = self.render_as(&request, form).unwrap_or_default();
            for marker in [PROMPT_MARKER, SYSTEM_MARKER] {
                if text.contains(marker) {
                    kept += 1;
                }
            }
        }
        kept
    }

    pub fn render(&self, request: &Request) -> Result<String> {
        self.render_as(request, self.content_form)
    }

    fn render_as(&self, request: &Request, form: ContentForm) -> Result<String> {
        let Some(environment) = &self.environment else { return Ok(request.prompt.clone()) };
        let mut messages = Vec::new();
        if let Some(system) = &request.system {
            messages.push(message("system", system, form));
        }
        messages.push(message("user", &request.prompt, form));

        let mut variables = json!({
            "messages": messages,
            "add_generation_prompt": true,
            "tools": null,
            "documents": null,
            "bos_token": self.special_tokens.bos,
            "eos_token": self.special_tokens.eos,
        });
        if let Some(thinking) = request.thinking {
            variables["enable_thinking"] = thinking.into();
        }
        let template = environment.get_template(TEMPLATE_NAME).map_err(template_fails)?;
        template.render(Value::from(Serde(variables))).map_err(template_fails)
    }

    /// Fails if the template's output lacks the prompt. That happens, for example, when the file of
    /// `--chat-template` holds a template's name, such as `chatml`, in place of its source.
    pub fn check(&self, request: &Request) -> Result<()> {
        let text = self.render(&Request { prompt: PROMPT_MARKER.into(), ..request.clone() })?;
        if !text.contains(PROMPT_MARKER) {
            return Err(Error::Unsupported("the chat template leaves the prompt out".into()));
        }
        Ok(())
    }
}

fn message(role: &str, text: &str, form: ContentForm) -> serde_json::Value {
    let content = match form {
        ContentForm::Text => json!(text),
        ContentForm::Parts => json!([{ "type": "text", "text": text }]),
    };
    json!({ "role": role, "content": content })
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
        let special_tokens = SpecialTokens { bos: "<s>".into(), eos: "</s>".into() };
        let template = ChatTemplate::new(&Template::Own, Some(source.into()), special_tokens)?;
        template.check(&request)?;
        template.render(&request)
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
