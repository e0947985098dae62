//! Turns results into tables, JSON, CSV, plots and a page.

mod page;
mod plots;
mod simulation;
mod summary;
mod tables;
mod turns_csv;

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};
pub use simulation::Simulation;
use summary::{Pair, Samples, Summary, jobs};
pub use tables::{Table, short};

use crate::{
    Results, Workload,
    plan::{self, Wave},
    workload::{Point, Policy},
};

pub struct Report<'a> {
    workload: &'a Workload,
    results: &'a Results,
    sections: Vec<Section<'a>>,
    waves_done: usize,
    waves: usize,
}

/// A point that has results.
pub struct Section<'a> {
    point: &'a Point,
    groups: Vec<Group<'a>>,
}

struct Group<'a> {
    policy: &'a Policy,
    pairs: Vec<Pair<'a>>,
    samples: Samples,
    summary: Summary,
}

impl<'a> Report<'a> {
    /// Of the waves that the workload asks for, as far as they have been run.
    pub fn new(workload: &'a Workload, results: &'a Results) -> Self {
        let (waves, baseline) =
            (plan::waves(workload), Policy::built_in(Policy::BASELINE).expect("it is built in"));
        let group = |point: &Point, policy: &'a Policy| {
            let own =
                waves.iter().filter(|wave| wave.point.id == point.id && wave.policy == policy);
            let pair = |&wave: &Wave| {
                Some(Pair {
                    wave: results.of(wave)?,
                    baseline: results.of(Wave { policy: &baseline, ..wave }),
                })
            };
            let pairs = Vec::from_iter(own.filter_map(pair));
            let samples = Samples::of(&pairs);
            (!pairs.is_empty()).then(|| Group {
                policy,
                summary: Summary::of(&pairs, &samples).with_snapshots_of(&point.settings),
                pairs,
                samples,
            })
        };
        let section = |point: &'a Point| Section {
            point,
            groups: point.policies.iter().filter_map(|policy| group(point, policy)).collect(),
        };
        let sections =
            Vec::from_iter(workload.points.iter().map(section).filter(|it| !it.groups.is_empty()));
        let waves_done =
            sections.iter().flat_map(|it| &it.groups).map(|group| group.pairs.len()).sum();
        Self { workload, results, sections, waves_done, waves: waves.len() }
    }

    pub fn tables(&self) -> Vec<Table> {
        let titled = |section: &Section| {
            let label = section.point.label();
            tables::of(section).into_iter().map(move |table| match &*label {
                "" => table,
                label => Table { title: format!("{label}: {}", table.title), ..table },
            })
        };
        self.sections.iter().flat_map(titled).collect()
    }

    pub fn json(&self) -> Value {
        let point = |Section { point, groups }: &Section| {
            let mut settings = json!(point.settings);
            if point.settings.speed.is_infinite() {
                settings["speed"] = "inf".into();
            }
            json!({
                "swept": BTreeMap::from_iter(point.swept.clone()),
                "settings": settings,
                "traces": Vec::from_iter(point.tasks.iter().map(|task| &task.name)),
                "policies": BTreeMap::from_iter(groups.iter().map(|group| (&group.policy.name, &group.summary))),
            })
        };
        json!({
            "workload": self.workload.name,
            "machine": self.results.machine,
            "waves": self.waves,
            "waves_done": self.waves_done,
            "unplayable": self.workload.unplayable(),
            "failures": self.failures(),
            "broken_promises": self.broken_promises(),
            "points": Vec::from_iter(self.sections.iter().map(point)),
        })
    }

    /// A line for each job that did not get to its end.
    pub fn failures(&self) -> Vec<String> {
        let lines = self.groups().flat_map(|group| {
            jobs(&group.pairs).filter_map(|(job, _)| {
                Some(format!("{}, {} failed {}", group.policy.name, job.trace, job.error.as_ref()?))
            })
        });
        lines.collect()
    }

    /// A line for each restore that Turnpoint itself got wrong.
    pub fn broken_promises(&self) -> Vec<String> {
        let lines =
            self.groups().filter(|group| group.policy.promises_exactness()).flat_map(|group| {
                jobs(&group.pairs).flat_map(|(job, _)| {
                    job.judgements.iter().filter_map(|it| {
                        Some(format!(
                            "{}, {}: the restore of turn {} is not exact: {}",
                            group.policy.name,
                            job.trace,
                            it.turn,
                            it.differences.first()?
                        ))
                    })
                })
            });
        lines.collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let Self { waves, waves_done, .. } = self;
        let unfinished = (waves_done < waves).then(|| {
            format!("only {waves_done} of {waves} waves have been run; add --resume to go on")
        });
        [unfinished.into_iter().collect(), self.failures(), self.broken_promises()].concat()
    }

    /// Into the results' folder.
    pub fn write(&self) -> Result<()> {
        let write = |name: &str, content: &[u8]| {
            let path = self.results.folder.join(name);
            fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
        };
        write("summary.json", format!("{:#}\n", self.json()).as_bytes())?;
        write("turns.csv", &turns_csv::render(&self.sections)?)?;
        let suffix = |number: usize| {
            if self.workload.points.len() == 1 { String::new() } else { format!("-{number}") }
        };
        let each = (1..)
            .zip(&self.sections)
            .map(|(number, section)| plots::of_section(section, &suffix(number)));
        let (overall, each) = (plots::overhead(&self.sections)?, each.collect::<Result<Vec<_>>>()?);
        for plot in overall.iter().chain(each.iter().flatten()) {
            write(&format!("{}.svg", plot.name), plot.svg.as_bytes())?;
        }
        write("report.html", page::render(self, &overall, &each).as_bytes())
    }

    fn groups(&self) -> impl Iterator<Item = &Group<'a>> {
        self.sections.iter().flat_map(|section| &section.groups)
    }
}
