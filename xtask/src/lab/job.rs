//! What a guest is to run, as a shell script.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

/// The script that does in the guest what `command` would do on the host.
pub fn script(command: &Command) -> Vec<u8> {
    let mut script = b"cd ".to_vec();
    script.extend(quoted(command.get_current_dir().unwrap_or(Path::new("/")).as_os_str()));
    script.extend(b" || exit\n");
    for (name, value) in command.get_envs() {
        let Some(value) = value else { continue };
        script.extend([b"export ", name.as_bytes(), b"=", &quoted(value), b"\n"].concat());
    }
    script.extend(b"exec");
    for word in [command.get_program()].into_iter().chain(command.get_args()) {
        script.push(b' ');
        script.extend(quoted(word));
    }
    script
}

fn quoted(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shell::Run;

    #[test]
    fn the_shell_changes_no_word() {
        let odd = "it's $HOME, `id`\n\\ *";
        let mut command = Command::new("sh");
        command.args(["-c", r#"printf '%s|' "$PWD" "$ODD" "$@""#, "sh", odd, ""]);
        let script = script(command.env("ODD", odd).current_dir("/usr"));
        let said = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script)).read().unwrap();
        assert_eq!(said, format!("/usr|{odd}|{odd}||"));
    }
}
