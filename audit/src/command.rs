//! What a report shows of a command line: the names of the program and of its flags.
//!
//! Reports are passed around, and any value or positional argument may be a secret.

use crate::text::{printable, printable_line};

const HIDDEN: &str = "***";
/// The kernel cuts a process's name to this length.
const NAME_BYTES_MAX: usize = 15;
/// Python's options that take no value, and so cannot be mistaken for its script.
const PYTHON_SWITCHES: &str = "bBdEIOPqsSuv";

/// Summarizes the content of `/proc/PID/cmdline`, as in `python3 -m vllm *** --port ***`.
pub(crate) fn summary(line: &str) -> String {
    // `setproctitle` pads its title with zero bytes.
    let mut arguments = line.trim_end_matches('\0').split('\0');
    let (program, rest_of_title) = split_title(arguments.next().unwrap_or_default());
    let arguments = Vec::from_iter(arguments);
    let mut words = vec![program.to_owned()];
    if rest_of_title.trim().is_empty() {
        let (script, rest) = split_script(program, &arguments);
        words.extend(script.into_iter().map(String::from));
        words.extend(flag_names(rest));
    } else {
        // In a title that the process wrote itself, nothing shows where an argument ends.
        words.push(HIDDEN.into());
    }
    words.dedup_by(|next, first| next == HIDDEN && first == HIDDEN);
    printable_line(&words.join(" "))
}

/// The name of a process, from the kernel's name for it, which `setproctitle` sets to the start of
/// the title. A name that was cut is completed from `read_line`, so that `sglang::scheduler_TP0`
/// differs from `sglang::scheduler_TP1`.
pub(crate) fn process_name(name: &str, read_line: impl FnOnce() -> Option<String>) -> String {
    let line = (name.len() == NAME_BYTES_MAX).then(read_line).flatten().unwrap_or_default();
    let title = line.split('\0').next().filter(|title| title.starts_with(name));
    printable(split_title(title.unwrap_or(name)).0)
}

/// Splits a path or a title into the program's name, without its folder, and what follows that.
/// A colon ends the name, as in `sshd: user` or a URL, but that of `VLLM::EngineCore` does not.
fn split_title(title: &str) -> (&str, &str) {
    let ends_name = |&(at, character): &(usize, char)| match character {
        ':' => !title[..at].ends_with(':') && !title[at..].starts_with("::"),
        _ => character == '=' || character.is_whitespace(),
    };
    let end = title.char_indices().find(ends_name).map_or(title.len(), |(at, _)| at);
    let (path, rest) = title.split_at(end);
    (path.rsplit('/').next().unwrap_or_default(), rest)
}

/// Splits an interpreter's arguments into the words that name its script or module, and the others.
/// If any option that may take a value comes first, such as `-c`, no script is named.
fn split_script<'a>(program: &str, arguments: &'a [&'a str]) -> (Vec<&'a str>, &'a [&'a str]) {
    let is_python = program
        .strip_prefix("python")
        .is_some_and(|version| version.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'));
    let is_switch = |argument: &&&str| {
        let letters = argument.strip_prefix('-').filter(|letters| !letters.is_empty());
        is_python && letters.is_some_and(|all| all.chars().all(|it| PYTHON_SWITCHES.contains(it)))
    };
    let is_interpreter = is_python || ["sh", "bash"].contains(&program);
    let (switches, rest) = arguments.split_at(arguments.iter().take_while(is_switch).count());
    match rest {
        ["-m", module, rest @ ..] if is_python => {
            ([switches, &["-m", split_title(module).0]].concat(), rest)
        }
        [script, rest @ ..] if is_interpreter && !script.starts_with(['-', '+']) => {
            ([switches, &[split_title(script).0]].concat(), rest)
        }
        _ => (switches.to_vec(), rest),
    }
}

/// One word for each argument: a flag's name, or [`HIDDEN`].
///
/// Only the program knows which of its flags take a value, and a value may begin with a dash. So
/// the argument after a flag is always hidden, unless that flag has its value after `=`.
fn flag_names(arguments: &[&str]) -> impl Iterator<Item = String> {
    let (mut may_be_value, mut have_flags_ended) = (false, false);
    arguments.iter().map(move |&argument| {
        let name = flag_name(argument).filter(|_| !may_be_value && !have_flags_ended);
        have_flags_ended |= argument == "--";
        may_be_value = argument.starts_with('-') && !argument.contains('=');
        match name {
            None => HIDDEN.to_owned(),
            Some(name) if name == argument => name.to_owned(),
            Some(name) if argument[name.len()..].starts_with('=') => format!("{name}={HIDDEN}"),
            Some(name) => format!("{name}{HIDDEN}"),
        }
    })
}

/// A flag with one dash keeps one letter, since its value may follow at once, as in `-pSECRET`.
fn flag_name(argument: &str) -> Option<&str> {
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let length = match argument.as_bytes() {
        bytes @ [b'-', b'-', b'a'..=b'z' | b'A'..=b'Z', ..] => {
            bytes.iter().take_while(is_in_name).count()
        }
        [b'-', b'a'..=b'z' | b'A'..=b'Z', ..] => 2,
        _ => return None,
    };
    Some(&argument[..length])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `|` stands for the zero byte after each argument.
    #[track_caller]
    fn assert_summaries(cases: &[(&str, &str)]) {
        for (line, expected) in cases {
            assert_eq!(summary(&line.replace('|', "\0")), *expected, "{line}");
        }
    }

    #[test]
    fn only_the_names_of_the_program_and_its_flags_are_shown() {
        assert_summaries(&[
            (
                "/bin/vllm|serve|SECRET|--port|1|--any|SECRET|SECRET|",
                "vllm *** --port *** --any ***",
            ),
            ("db|--dsn=SECRET|--tls=|-h|SECRET|-pSECRET|", "db --dsn=*** --tls=*** -h *** -p***"),
            ("a|--b:SECRET|", "a --b***"),
            ("a|--c SECRET|", "a --c***"),
            ("env|TOKEN=SECRET|redis://me:SECRET@host|", "env ***"),
            ("é|-é|é|--aé|", "é *** --a***"),
        ]);
    }

    #[test]
    fn a_value_that_begins_with_a_dash_is_not_taken_for_a_flag() {
        assert_summaries(&[
            ("a|--pin|--secret|b|--port|1|", "a --pin *** --port ***"),
            ("a|--verbose|--pin|--secret|", "a --verbose ***"),
            ("a|-vp|-secret|", "a -v*** ***"),
            ("a|--pin||--port|-1|", "a --pin *** --port ***"),
            ("a|-----BEGIN SECRET|b|-1234|", "a ***"),
            ("a|--|b|--secret|", "a ***"),
        ]);
    }

    #[test]
    fn an_interpreter_shows_its_script_or_module_but_never_its_code() {
        assert_summaries(&[
            ("/env/bin/python3.12|/env/bin/vllm|serve|SECRET|", "python3.12 vllm ***"),
            ("python|-u|-m|sglang.serve|--key|SECRET|", "python -u -m sglang.serve --key ***"),
            ("python|-c|SECRET|SECRET|", "python -c ***"),
            ("python|-uc|SECRET|", "python -u*** ***"),
            ("python|-cSECRET|SECRET|", "python -c*** ***"),
            ("python|-X|SECRET|app.py|", "python -X ***"),
            ("python|-|SECRET|", "python ***"),
            ("python-tool|SECRET|", "python-tool ***"),
            ("bash|/opt/start.sh|SECRET|", "bash start.sh ***"),
            ("sh|-c|TOKEN=SECRET serve --SECRET|", "sh -c ***"),
        ]);
    }

    #[test]
    fn a_rewritten_title_keeps_its_first_word() {
        assert_summaries(&[
            ("VLLM::EngineCore||||", "VLLM::EngineCore"),
            ("sglang::scheduler_TP0    ", "sglang::scheduler_TP0"),
            ("/usr/bin/app --key a/SECRET --SECRET||", "app ***"),
            ("https://host/SECRET|", "https ***"),
            ("TOKEN=a/SECRET|", "TOKEN ***"),
        ]);
    }

    #[test]
    fn a_process_name_is_completed_from_its_title_and_has_no_arguments() {
        for (name, line, expected) in [
            ("sglang::schedul", "sglang::scheduler_TP1\0\0", "sglang::scheduler_TP1"),
            ("VLLM::EngineCor", "VLLM::EngineCore --key SECRET\0", "VLLM::EngineCore"),
            ("VLLM::EngineCor", "", "VLLM::EngineCor"),
            ("db -pSECRET", "db -pSECRET\0", "db"),
            ("a_long_scripts_", "python\0a_long_scripts_name\0", "a_long_scripts_"),
        ] {
            assert_eq!(process_name(name, || Some(line.into())), expected);
        }
    }
}
