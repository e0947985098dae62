//! The daemon's configuration file. Each key is one of `serve`'s options, so the two cannot disagree on what
//! there is or what it takes. The command line and the environment outrank it.

use std::{error::Error, ffi::OsString, fs::File, io::Read, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, error::ErrorKind, parser::ValueSource};
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;
const NOT_SETTINGS: [&str; 8] =
    ["check", "config", "help", "json", "state-dir", "tenant", "token-file", "url"];

/// Adds what the file says to the arguments, if they are for `serve` and name one.
pub fn with_file(cli: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    if !arguments.iter().any(|it| it == "serve") {
        return Ok(arguments);
    }
    let matches = cli.clone().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let given = matches.as_ref().and_then(|it| it.subcommand_matches("serve"));
    let Some((given, path)) = given.and_then(|it| Some((it, it.get_one::<PathBuf>("config")?)))
    else {
        return Ok(arguments);
    };
    let mut text = String::new();
    let read = File::open(path).and_then(|it| it.take(MAX_BYTES + 1).read_to_string(&mut text));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "{} is over 1 MiB", path.display());
    let options = options_in(text.trim_start_matches('\u{feff}'), cli, given);
    arguments.extend(
        options.map_err(|error| anyhow!("{}:{error}", path.display()))?.into_iter().map(Into::into),
    );
    Ok(arguments)
}

/// An error starts with its line's number.
fn options_in(text: &str, mut cli: Command, given: &ArgMatches) -> Result<Vec<String>> {
    let line = |offset: usize| {
        text.as_bytes()[..offset.min(text.len())].iter().filter(|&&c| c == b'\n').count() + 1
    };
    let table = DeTable::parse(text).map_err(|error| {
        let number = line(error.span().map_or(0, |it| it.start));
        let key = text
            .lines()
            .nth(number - 1)
            .and_then(|it| it.split_once('='))
            .map(|it| format!("{:.80}: ", it.0.trim()));
        anyhow!("{number}: {}{}", key.unwrap_or_default(), error.message())
    })?;
    cli.build();
    let serve = cli.find_subcommand("serve").context("there is no `serve`")?;
    let settings = Vec::from_iter(
        serve
            .get_arguments()
            .filter(|it| it.get_long().is_some_and(|it| !NOT_SETTINGS.contains(&it))),
    );
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(key, _)| key.span().start);
    let (mut options, mut seen, mut placed) = (Vec::new(), Vec::new(), Vec::new());
    for (key, value) in entries {
        let place = format!("{}: {:.80}", line(key.span().start), key.get_ref());
        let mut add = || {
            let setting = find(&settings, &key.get_ref().replace('_', "-"))?;
            ensure!(!seen.contains(&setting.get_id()), "it is set twice");
            seen.push(setting.get_id());
            let words = words(setting, value.get_ref())?;
            let source = given.value_source(setting.get_id().as_str());
            if !matches!(source, Some(ValueSource::CommandLine | ValueSource::EnvVariable)) {
                options.extend(words);
            }
            complaint(serve, &options)
                .filter(|it| it.0 != ErrorKind::MissingRequiredArgument)
                .map_or(Ok(setting), |it| bail!(it.1))
        };
        let setting = add().map_err(|error| anyhow!("{place}: {error}"))?;
        placed.push((place, setting));
    }
    for (place, setting) in placed {
        let lacks = |other: &str| !seen.iter().any(|it| *it == other) && !given.contains_id(other);
        match setting.get_long() {
            Some("tls-cert" | "tls-name") if lacks("tls_key") => {
                bail!("{place}: it needs `tls-key` too")
            }
            Some("tls-key") if lacks("tls_cert") => bail!("{place}: it needs `tls-cert` too"),
            _ => {}
        }
    }
    Ok(options)
}

fn find<'a>(settings: &[&'a Arg], name: &str) -> Result<&'a Arg> {
    let distance = |it: &Arg| strsim::damerau_levenshtein(name, it.get_long().unwrap_or_default());
    match settings.iter().map(|&it| (distance(it), it)).min_by_key(|it| it.0) {
        Some((0, setting)) => Ok(setting),
        Some((..=3, near)) => {
            bail!("there is no such setting; is `{}` meant?", near.get_long().unwrap_or_default())
        }
        _ => bail!("there is no such setting; `turnpoint serve --help` lists them"),
    }
}

fn words(setting: &Arg, value: &DeValue) -> Result<Vec<String>> {
    let name = setting.get_long().unwrap_or_default();
    let one = |value: &DeValue| match value {
        DeValue::String(text) => Ok(format!("--{name}={text}")),
        DeValue::Integer(number) => {
            Ok(format!("--{name}={}", i64::from_str_radix(number.as_str(), number.radix())?))
        }
        DeValue::Float(number) => Ok(format!("--{name}={}", number.as_str())),
        other => bail!("it takes text or a number, not {}", other.type_str()),
    };
    match (setting.get_action(), value) {
        (ArgAction::SetTrue, &DeValue::Boolean(is_set)) => {
            Ok(Vec::from_iter(is_set.then(|| format!("--{name}"))))
        }
        (ArgAction::SetTrue, _) => bail!("it takes true or false"),
        (ArgAction::Append, DeValue::Array(items)) => {
            items.iter().map(|it| one(it.get_ref())).collect()
        }
        _ => Ok(vec![one(value)?]),
    }
}

fn complaint(serve: &Command, options: &[String]) -> Option<(ErrorKind, String)> {
    let error = serve
        .clone()
        .try_get_matches_from(["serve"].into_iter().chain(options.iter().map(|it| &**it)))
        .err()?;
    let whole = error.to_string();
    let first =
        Vec::from_iter(whole.lines().take_while(|it| !it.is_empty()).map(str::trim)).join(" ");
    Some((
        error.kind(),
        error.source().map_or(first.replacen("error: ", "", 1), ToString::to_string),
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Cli;

    fn read(text: &str, options: &str) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let line = format!("t serve --config {} {options}", file.path().display());
        let given = Vec::from_iter(line.split_whitespace().map(OsString::from));
        let added = with_file(Cli::command(), given.clone())?.split_off(given.len());
        Ok(added.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn a_file_reads_as_it_was_saved_and_yields_to_the_command_line() {
        let text = "\u{feff}# Ours\r\n\r\npool_size = '2G'\r\naudit = 0.5\r\nsoft-dirty = true\r\neager-restore = false\r\n\
                    dns = ['1.1.1.1', '8.8.8.8']\r\nlisten = 7_870";
        let expected = "--pool-size=2G --soft-dirty --dns=1.1.1.1 --dns=8.8.8.8 --listen=7870";
        assert_eq!(read(text, "--audit 1").unwrap(), expected);
        let packaged = include_str!("../../deploy/turnpoint.toml").replace("group =", "# group =");
        assert_eq!(read(&packaged, "").unwrap(), "--listen=127.0.0.1:7870");
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_key() {
        for (text, expected) in [
            (
                "\npool-sise = '2G'",
                ":2: pool-sise: there is no such setting; is `pool-size` meant?",
            ),
            ("[daemon]\naudit = 1", ":1: daemon: there is no such setting"),
            ("audit = 0\npool-size = 'lots'", ":2: pool-size: "),
            ("audit = 0\n\npool-size = 2G", ":3: pool-size: "),
            ("audit = 0\naudit = 1", ":2: audit: duplicate key"),
            ("soft-dirty = true\nsoft_dirty = true", ":2: soft_dirty: it is set twice"),
            ("soft-dirty = 'yes'", ":1: soft-dirty: it takes true or false"),
            ("listen = ['a']", ":1: listen: it takes text or a number, not array"),
            ("log-format = 'xml'", "[possible values: text, json]"),
            (
                "zfs = 'a'\npool-max = '1G'",
                ":2: pool-max: the argument '--zfs <DATASET>' cannot be used with",
            ),
            ("tls-cert = 'a'", ":1: tls-cert: it needs `tls-key` too"),
        ] {
            let error = read(text, "").unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
