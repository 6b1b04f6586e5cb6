//! Reads the layouts of the parameter structs from a build's `llama.h`.
//!
//! This is no C parser. It knows the plain declarations that llama.cpp and its forks use in those
//! two structs, and refuses anything else, since a guess could move every later field.

use std::collections::BTreeMap;

use regex::regex;

use super::layout::{Class, Layout, Layouts, Scalar};

/// The error says what could not be understood.
pub fn layouts(header: &str) -> Result<Layouts, String> {
    let code = without_comments(header);
    Ok(Layouts {
        model: layout_of("llama_model_params", &code)?,
        context: layout_of("llama_context_params", &code)?,
        constants: enum_constants(&code),
    })
}

/// Lists the functions that the header declares.
pub fn functions(header: &str) -> Vec<String> {
    let code = without_comments(header);
    let declarations = regex!(r"LLAMA_API\s[^;(#]*?(llama_[a-z0-9_]+)\s*\(").captures_iter(&code);
    declarations.map(|declaration| declaration[1].to_owned()).collect()
}

/// This runs at every start of the bundled engine too, and is much faster than compiling a regex.
fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some((before, after_slash)) = text.split_once('/') {
        code += before;
        let comment_end = match after_slash.chars().next() {
            Some('/') => "\n",
            Some('*') => "*/",
            _ => {
                code.push('/');
                text = after_slash;
                continue;
            }
        };
        code.push('\n');
        text = after_slash[1..].split_once(comment_end).map_or("", |(_comment, rest)| rest);
    }
    code + text
}

/// Returns what stands between the braces of every definition that starts with `keyword`, such as
/// `enum`, each with the name before its opening brace.
fn definitions<'a>(keyword: &str, code: &'a str) -> Vec<(&'a str, &'a str)> {
    let mut found = Vec::new();
    for (start, _) in code.match_indices(keyword) {
        let rest = code[start + keyword.len()..].trim_start();
        let name_length = rest.find(|character| !is_in_name(character)).unwrap_or(rest.len());
        let (name, rest) = rest.split_at(name_length);
        if let Some(rest) = rest.trim_start().strip_prefix('{')
            && let Some((body, _)) = rest.split_once('}')
        {
            found.push((name, body));
        }
    }
    found
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn layout_of(name: &str, code: &str) -> Result<Layout, String> {
    let structs = definitions("struct", code);
    let Some((_, body)) = structs.iter().find(|(found, _)| *found == name) else {
        return Err(format!("it does not define {name}"));
    };
    let mut layout = Layout::default();
    for declaration in body.split(';').map(str::trim).filter(|text| !text.is_empty()) {
        let Some((field, scalar)) = parse_field(declaration, code) else {
            let words = Vec::from_iter(declaration.split_whitespace()).join(" ");
            return Err(format!("llm-dyno cannot tell the size of `{words}` in {name}"));
        };
        layout.push(field, scalar);
    }
    Ok(layout)
}

/// Splits a declaration such as `const float * tensor_split` into the field's name and type.
fn parse_field<'a>(declaration: &'a str, code: &str) -> Option<(&'a str, Scalar)> {
    // Arrays, bit fields, lists of names and `#if` are all refused here.
    let is_plain = |character: char| {
        is_in_name(character) || character == '*' || character.is_ascii_whitespace()
    };
    if !declaration.chars().all(is_plain) {
        return None;
    }
    let (c_type, name) = declaration.split_at(declaration.rfind(|it| !is_in_name(it))? + 1);
    if c_type.contains('*') {
        return Some((name, Scalar::POINTER));
    }
    let words = Vec::from_iter(c_type.split_whitespace().filter(|&word| word != "const"));
    let scalar = match words[..] {
        ["bool"] => Scalar::BOOL,
        ["int" | "int32_t" | "llama_token" | "llama_pos" | "llama_seq_id"] => Scalar::I32,
        ["enum", _] | ["ggml_type"] => Scalar::I32,
        ["uint32_t" | "unsigned"] | ["unsigned", "int"] => Scalar::U32,
        ["float"] => Scalar::F32,
        ["size_t"] => Scalar::SIZE,
        ["int64_t"] => Scalar { class: Class::Signed, size: 8 },
        ["uint64_t"] => Scalar { class: Class::Unsigned, size: 8 },
        ["double"] => Scalar { class: Class::Float, size: 8 },
        // These two pointers to functions are defined in ggml's headers.
        ["ggml_backend_sched_eval_callback" | "ggml_abort_callback"] => Scalar::POINTER,
        [alias] if code.contains(&format!("(*{alias})")) => Scalar::POINTER,
        _ => return None,
    };
    Some((name, scalar))
}

/// Leaves out a constant whose value is an expression, and those that count on from it.
fn enum_constants(code: &str) -> BTreeMap<String, i64> {
    let mut constants = BTreeMap::new();
    for (_, body) in definitions("enum", code) {
        let mut next = Some(0i64);
        for entry in body.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = match entry.split_once('=') {
                Some((name, value)) => (name.trim(), value.trim().parse().ok()),
                None => (entry, next),
            };
            if let Some(value) = value {
                constants.insert(name.to_owned(), value);
            }
            next = value.and_then(|value| value.checked_add(1));
        }
    }
    constants
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;
    use crate::native::sys::{self, llama_context_params, llama_model_params};

    const BUNDLED: &str = include_str!(env!("DYNO_LLAMA_HEADER"));

    #[test]
    fn the_bundled_header_gives_the_offsets_that_clang_found() {
        let Layouts { model, context, constants } = layouts(BUNDLED).unwrap();
        assert_eq!(model.size(), size_of::<llama_model_params>());
        assert_eq!(context.size(), size_of::<llama_context_params>());
        let offset = |layout: &Layout, name| layout.field(name).unwrap().offset;
        assert_eq!(offset(&model, "tensor_split"), offset_of!(llama_model_params, tensor_split));
        assert_eq!(offset(&model, "no_alloc"), offset_of!(llama_model_params, no_alloc));
        assert_eq!(offset(&context, "type_v"), offset_of!(llama_context_params, type_v));
        assert_eq!(offset(&context, "ctx_other"), offset_of!(llama_context_params, ctx_other));
        assert_eq!(constants["LLAMA_LOAD_MODE_AUTO"], i64::from(sys::LLAMA_LOAD_MODE_AUTO));
        assert_eq!(constants["LLAMA_PROCESS_TYPE_DECODE"], 1);
        assert!(functions(BUNDLED).iter().any(|name| name == "llama_get_logits_ith"));
    }

    #[test]
    fn a_field_of_unknown_size_is_refused_by_name() {
        for field in ["float shares[16]", "struct options more", "bool a, b", "#if X\nbool a"] {
            let header = BUNDLED.replace("int32_t main_gpu;", &format!("{field};"));
            let problem = layouts(&header).unwrap_err();
            assert!(problem.contains(&field.replace('\n', " ")), "{problem}");
        }
    }

    #[test]
    fn comments_and_windows_line_ends_change_nothing() {
        let commented = BUNDLED.replace("int32_t main_gpu;", "/* bool a; } */ int32_t main_gpu;");
        assert_eq!(layouts(&commented.replace('\n', "\r\n")), layouts(BUNDLED));
    }

    mod fuzz {
        #[test]
        fn c_headers() {
            let file = tempfile::NamedTempFile::new().unwrap();
            let seed = super::without_comments(super::BUNDLED).into_bytes();
            crate::fuzzer::survives(file.path(), &[seed], || {
                let Ok(text) = crate::files::read_text(file.path()) else { return false };
                super::layouts(&text).is_ok()
            });
        }
    }
}
