//! What a command's `user` means, by the sandbox's own files. A static program has no name service.

const MAX_ID: u32 = 65_535;

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: Option<String>,
    pub home: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// `spec` is `USER` or `USER:GROUP`, each by name or number.
    pub fn parse(spec: &str, passwd: &str, group: &str) -> Result<Self, &'static str> {
        let (user, wanted_group) = spec.split_once(':').map_or((spec, None), |(u, g)| (u, Some(g)));
        if spec.split(':').any(|part| part.parse().is_ok_and(|id: u64| id > MAX_ID.into())) {
            return Err("no id above 65535");
        }
        let entry = find(passwd, user);
        let field =
            |index: usize| entry.as_ref().and_then(|(_, fields)| fields.get(index).copied());
        let uid = entry.as_ref().map(|(id, _)| *id).or(id(user)).ok_or("no such user")?;
        let gid = match wanted_group {
            Some(name) => {
                find(group, name).map(|(id, _)| id).or(id(name)).ok_or("no such group")?
            }
            None => field(3).and_then(id).unwrap_or(uid),
        };
        let is_member = |fields: &[&str]| {
            fields.get(3).is_some_and(|list| list.split(',').any(|name| Some(name) == field(0)))
        };
        let others =
            entries(group).filter(|(_, fields)| wanted_group.is_none() && is_member(fields));
        Ok(Self {
            name: field(0).map(str::to_owned),
            home: field(5).unwrap_or(if uid == 0 { "/root" } else { "/" }).to_owned(),
            uid,
            gid,
            groups: std::iter::once(gid).chain(others.map(|(id, _)| id)).collect(),
        })
    }
}

fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id <= MAX_ID)
}

/// In both files a line's first field is its name, and its third is its id.
fn entries(file: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    file.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        Some((id(fields.get(2)?)?, fields))
    })
}

fn find<'a>(file: &'a str, key: &str) -> Option<(u32, Vec<&'a str>)> {
    entries(file).find(|(number, fields)| fields[0] == key || Some(*number) == id(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\r\n\nbroken\nann:x:1000:100::/home/ann:/bin/sh\n";
    const GROUP: &str = "users:x:100:\nsudo:x:27:bob,ann\n";

    #[test]
    fn users_are_found_by_name_or_number() {
        let find =
            |spec| User::parse(spec, PASSWD, GROUP).map(|user| (user.uid, user.groups, user.home));
        assert_eq!(find("ann"), Ok((1000, vec![100, 27], "/home/ann".into())));
        assert_eq!(find("1000"), find("ann"));
        assert_eq!(find("ann:sudo"), Ok((1000, vec![27], "/home/ann".into())));
        assert_eq!(find("7:8"), Ok((7, vec![8], "/".into())));
        assert_eq!(find("bob"), Err("no such user"));
        assert_eq!(find("65536"), Err("no id above 65535"));
        assert_eq!(find("ann:wheel"), Err("no such group"));
    }
}
