//! A workload file, with its sweep spread out into points.

mod policy;
mod settings;
mod tasks;

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use policy::{Policy, Saves};
use serde_json::json;
pub use settings::{FaultKind, RuntimeKind, Settings, Shape, Waits};
use tasks::Library;
pub use tasks::{Origin, Start, Task};
use toml::{Table, Value};
use turnpoint_harness::trace::{decode_text, excerpt};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_POINTS: usize = 1000;

pub struct Workload {
    pub name: String,
    pub(crate) points: Vec<Point>,
    /// Keys that mean nothing, and were passed over.
    pub unknown_keys: BTreeSet<String>,
}

/// One combination of a sweep's values.
pub struct Point {
    /// Those values, as text.
    pub swept: Vec<(String, String)>,
    pub settings: Settings,
    pub policies: Vec<Policy>,
    pub tasks: Vec<Task>,
    /// Equal for two points whose results can stand for each other.
    pub id: String,
}

impl Workload {
    /// Each of `changes` is `KEY=VALUE`. `rootfs` stands in for every trace's own origin.
    pub fn read(path: &Path, changes: &[String], rootfs: Option<&str>) -> Result<Self> {
        let mut bytes = Vec::new();
        let length = File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(length as u64 <= MAX_FILE_BYTES, "it is over 4 MiB");
        let text = decode_text(&bytes)?;
        let text = text.trim_start_matches('\u{feff}');
        ensure!(
            !text.trim_start().starts_with('{'),
            "it is JSON, and a workload is TOML; name a trace in one, under [[trace]]"
        );
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            anyhow!(
                "line {}: {}",
                before.filter(|&byte| byte == b'\n').count() + 1,
                error.message()
            )
        })?;
        let changed =
            changes.iter().map(|change| apply(&mut table, change)).collect::<Result<Vec<_>>>()?;

        let folder =
            std::path::absolute(path)?.parent().context("it is no file")?.canonicalize()?;
        let mut library = Library { folder: &folder, rootfs, read: HashMap::new() };
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut workload = Self { name, points: Vec::new(), unknown_keys: BTreeSet::new() };
        for (table, swept) in spread(table)? {
            let mut unknown = Vec::new();
            let settings: Settings =
                serde_ignored::deserialize(table, |key| unknown.push(key.to_string()))
                    .map_err(|error| anyhow!("{}", excerpt(&error.to_string(), 400)))?;
            let is_meant =
                |key: &&String| changed.contains(key) || swept.iter().any(|it| it.0 == **key);
            if let Some(key) = unknown.iter().find(is_meant) {
                bail!("a workload has no key `{key}`");
            }
            workload.unknown_keys.extend(unknown);
            let point = Point::new(settings, swept, &mut library)?;
            match workload.points.iter_mut().find(|other| other.id == point.id) {
                Some(same) => same.absorb(point),
                None => workload.points.push(point),
            }
        }
        Ok(workload)
    }

    /// A line for each kind of call that a replay leaves out, though it may have changed something.
    pub fn unplayable(&self) -> BTreeSet<String> {
        let tasks = self.points.iter().flat_map(|point| &point.tasks);
        let lines = tasks.flat_map(|task| {
            task.recording.trace.unplayable().into_iter().map(|((tool, why), calls)| {
                format!("{}: {calls} × {} cannot be replayed: {why}", task.name, excerpt(tool, 60))
            })
        });
        lines.collect()
    }
}

impl Point {
    fn new(
        settings: Settings,
        swept: Vec<(String, String)>,
        library: &mut Library,
    ) -> Result<Self> {
        settings.check()?;
        let tasks = library.tasks(&settings)?;
        let named = settings
            .policies
            .iter()
            .map(|name| Policy::named(name, &settings.custom, library.folder));
        let policies = named.collect::<Result<_>>()?;
        let traces = Vec::from_iter(tasks.iter().map(|task| (&task.recording.digest, &task.start)));
        let id =
            blake3::hash(json!([settings, traces]).to_string().as_bytes()).to_hex()[..16].into();
        let mut point = Self { swept, settings, policies, tasks, id };
        point.sort_policies();
        Ok(point)
    }

    /// Takes in a point that differs only in how much of it is run.
    fn absorb(&mut self, other: Self) {
        self.swept.retain(|value| other.swept.contains(value));
        self.settings.repeats = self.settings.repeats.max(other.settings.repeats);
        self.policies.extend(other.policies);
        self.sort_policies();
    }

    fn sort_policies(&mut self) {
        self.policies.sort_by_key(|policy| (Policy::rank(&policy.name), policy.name.clone()));
        self.policies.dedup_by(|a, b| a.name == b.name);
    }

    pub fn label(&self) -> String {
        Vec::from_iter(self.swept.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
    }
}

/// Sets a key, which is then no longer swept, and returns it. A value that is not TOML is a string.
fn apply(table: &mut Table, change: &str) -> Result<String> {
    let (key, text) =
        change.split_once('=').with_context(|| format!("--set takes KEY=VALUE, not {change:?}"))?;
    let (key, text) = (key.trim(), text.trim());
    let value = match text.parse::<Value>() {
        Ok(value) => value,
        Err(_) if matches!(key, "policies" | "faults") => {
            Vec::from_iter(text.split_terminator(',').map(str::trim)).into()
        }
        Err(_) => text.into(),
    };
    if let Some(Value::Table(sweep)) = table.get_mut("sweep") {
        sweep.remove(key);
    }
    match key.split_once('.') {
        Some((outer, inner)) => {
            let outer = table.entry(outer).or_insert(Table::new().into()).as_table_mut();
            outer.with_context(|| format!("--set cannot reach {key}"))?.insert(inner.into(), value)
        }
        None => table.insert(key.into(), value),
    };
    Ok(key.into())
}

type Swept = Vec<(String, String)>;

/// Every combination of the values under `[sweep]`.
fn spread(mut table: Table) -> Result<Vec<(Table, Swept)>> {
    let Value::Table(sweep) = table.remove("sweep").unwrap_or(Table::new().into()) else {
        bail!("`sweep` must be a table of lists");
    };
    let mut points = vec![(table, Swept::new())];
    for (key, values) in sweep {
        let values = values.as_array().filter(|values| !values.is_empty());
        let values =
            values.with_context(|| format!("sweep.{key} must be a list of the values to try"))?;
        ensure!(
            points.len() * values.len() <= MAX_POINTS,
            "its sweep has over {MAX_POINTS} points"
        );
        let with = |(mut table, mut swept): (Table, Swept), (number, value): (usize, &Value)| {
            let text = value.to_string().replace('"', "");
            swept.push((
                key.clone(),
                if text.len() > 40 { format!("#{}", number + 1) } else { text },
            ));
            table.insert(key.clone(), value.clone());
            (table, swept)
        };
        let each = |point: (Table, Swept)| {
            Vec::from_iter(values.iter().enumerate().map(|value| with(point.clone(), value)))
        };
        points = points.into_iter().flat_map(each).collect();
    }
    Ok(points)
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use super::*;

    /// With two scripted traces of ten turns, every other of which has a wait and a call.
    pub fn read(text: &str, changes: &[&str]) -> Result<Workload> {
        let folder = tempfile::Builder::new().prefix("[x]*").tempdir().unwrap();
        let call = json!({"function_name": "Bash", "arguments": {"command": "ls"}});
        let pair = [
            json!({"source": "agent", "extra": {"llm_seconds": 2}, "tool_calls": [call]}),
            json!({"source": "agent"}),
        ];
        let trace = json!({"schema_version": "ATIF-v1.7", "steps": Vec::from_iter(pair.iter().cycle().take(10))});
        for name in ["a.json", "b.json"] {
            fs::write(folder.path().join(name), trace.to_string()).unwrap();
        }
        let path = folder.path().join("w.toml");
        fs::write(&path, format!("{text}\n[[trace]]\npath = '*.json'\nrootfs = '/root'\n"))
            .unwrap();
        Workload::read(&path, &Vec::from_iter(changes.iter().map(|&it| it.into())), None)
    }

    #[test]
    fn a_sweep_gives_every_combination_but_of_what_is_set() {
        let text = "[sweep]\nsandboxes = [1, 4]\nfaults = [[], ['oom']]\nseed = [1, 2]";
        let workload = read(text, &["seed=7", "policies=turnpoint,none"]).unwrap();
        let labels = Vec::from_iter(workload.points.iter().map(Point::label));
        let expected = [
            "sandboxes=1 faults=[]",
            "sandboxes=1 faults=[oom]",
            "sandboxes=4 faults=[]",
            "sandboxes=4 faults=[oom]",
        ];
        assert_eq!(labels, expected);
        let last = &workload.points[3];
        assert_eq!((last.settings.seed, last.settings.sandboxes, last.tasks.len()), (7, 4, 2));
        assert_eq!(Vec::from_iter(last.policies.iter().map(|it| &it.name)), ["none", "turnpoint"]);
    }

    #[test]
    fn a_point_is_known_by_what_its_results_depend_on() {
        let id = |text| read(text, &[]).unwrap().points.remove(0).id;
        assert_eq!(id(""), id("repeats = 5\npolicies = ['chat']"));
        assert_ne!(id(""), id("speed = inf"));
        assert_ne!(id(""), id("setup = 'true'"));
        let merged = read("[sweep]\npolicies = [['chat'], ['none']]", &[]).unwrap().points;
        assert_eq!(
            (merged.len(), merged[0].policies.len(), merged[0].label()),
            (1, 2, String::new())
        );
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = read("setup = '''\na\nb\n'''", &[]).unwrap();
        let saved =
            read("\u{feff}\r\nnote = 1\r\n\r\nsetup = '''\r\na\r\nb\r\n'''\r\n", &[]).unwrap();
        assert_eq!(clean.points[0].id, saved.points[0].id);
        assert_eq!(Vec::from_iter(saved.unknown_keys), ["note"]);
    }

    #[test]
    fn an_error_names_its_cause() {
        let huge = format!("[sweep]\nseed = {0:?}\ndepth = {0:?}", Vec::from_iter(1..40));
        for (text, change, expected) in [
            ("\nseed = ", "seed=1", "line 2"),
            ("sandboxes = 0", "seed=1", "`sandboxes` must be from 1 to 1024, not 0"),
            ("ramp = -1", "seed=1", "`ramp` must be"),
            ("speed = nan", "seed=1", "`speed` must be"),
            ("seed = 'x'", "depth=1", "seed"),
            ("faults = ['flood']", "seed=1", "unknown variant `flood`"),
            ("faults = ['oom']", "shape=search", "only for the shape `replay`"),
            ("", "policies=best", "there is no policy \"best\""),
            ("runtime = 'microvm'", "policies=stock", "not in microVMs"),
            ("", "sped=2", "no key `sped`"),
            ("", "speed", "KEY=VALUE"),
            ("[sweep]\nsped = [1]", "seed=1", "no key `sped`"),
            ("[sweep]\nspeed = 1", "seed=1", "sweep.speed must be a list"),
            (&huge, "speed=1", "over 1000 points"),
            ("[custom]\nchat = ['x']", "seed=1", "name of a built-in"),
            ("[[trace]]\npath = 'a.json'", "seed=1", "no `rootfs` or `image`"),
            ("image = 'x'\n[[trace]]\npath = 'c*'", "seed=1", "there is no trace at"),
        ] {
            let error = format!("{:#}", read(text, &[change]).err().expect(expected));
            assert!(error.contains(expected), "{error:?} lacks {expected:?}");
        }
    }
}
