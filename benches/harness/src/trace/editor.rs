//! `str_replace_editor`, which OpenHands and SWE-agent both have.

use serde::Deserialize;

use super::{Action, Skip, error::path};

#[derive(Default, Deserialize)]
pub(super) struct Editor {
    pub command: String,
    pub path: String,
    pub file_text: Option<String>,
    pub old_str: Option<String>,
    pub new_str: Option<String>,
    pub insert_line: Option<usize>,
}

impl Editor {
    pub fn action(self, directory: &str) -> Result<Action, String> {
        let path = path(directory, "path", self.path)?;
        let (missing, new) = (|field| format!("`{}` needs {field}", self.command), self.new_str);
        Ok(match self.command.as_str() {
            "view" => Action::view(path),
            "create" => Action::write(path, self.file_text.ok_or_else(|| missing("file_text"))?),
            "str_replace" => {
                let old = self.old_str.ok_or_else(|| missing("old_str"))?;
                Action::replace(path, old, new.unwrap_or_default(), false)
            }
            "insert" => Action::Lines {
                path,
                keep: self.insert_line.ok_or_else(|| missing("insert_line"))?,
                drop: 0,
                text: new.ok_or_else(|| missing("new_str"))?,
            },
            "undo_edit" => Action::Skip(Skip::Unplayable("the editor's history is not recorded")),
            _ => Action::UNKNOWN,
        })
    }
}
