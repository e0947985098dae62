//! Finds a registry's login where `docker login` left it.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use docker_credential::{
    CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader,
};
use oci_client::secrets::RegistryAuth;
use turnpoint_model::excerpt;

use crate::{Error, Result, documents::without_bom};

/// The user under whom a registry takes a refresh token as a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
const HELPER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Login {
    pub auth: RegistryAuth,
    /// What to tell a user whom the registry turns away.
    pub refusal: String,
}

pub fn find(registry: &str, file: Option<&Path>) -> Result<Login> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".docker"))).unwrap_or_default();
    let file = file.map_or_else(|| folder.join("config.json"), Path::to_owned);
    let shown = excerpt(file.as_os_str().as_encoded_bytes(), 300);
    let unreadable =
        |why: &dyn std::fmt::Display| Error::Bad(format!("cannot read logins from {shown}: {why}"));
    let anonymous = |note: &str| Login {
        auth: RegistryAuth::Anonymous,
        refusal: format!(
            "{registry} has no such image, or wants a login, and {shown} has none for it{note}; \
             check the name, or run `docker login {registry}`"
        ),
    };
    let settings = match fs::metadata(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(anonymous("")),
        Ok(found) if !found.is_file() => return Err(unreadable(&"it is not a regular file")),
        _ => fs::read(&file).map_err(|cause| unreadable(&cause))?,
    };
    let settings = without_bom(&settings).trim_ascii();
    let key = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    let (user, password) = match ask(without_blanks(settings), key.to_owned()) {
        Ok(DockerCredential::UsernamePassword(user, password)) => (user, password),
        Ok(DockerCredential::IdentityToken(token)) => (TOKEN_USER.into(), token),
        Err(Failure::NoCredentialConfigured) => return Ok(anonymous("")),
        Err(Failure::ConfigReadError) if settings.is_empty() => return Ok(anonymous("")),
        Err(Failure::ConfigReadError) => return Err(unreadable(&"it is not Docker's JSON")),
        Err(Failure::CredentialDecodingError | Failure::CredentialMismatchError) => {
            return Err(unreadable(&format_args!("its entry for {registry} is malformed")));
        }
        // A helper also fails for a registry that it does not know, whose image may be public.
        Err(_) => return Ok(anonymous(" (its credential helper gave none, or could not be run)")),
    };
    let refusal = format!("{registry} refused the login in {shown}; run `docker login {registry}`");
    Ok(Login { auth: RegistryAuth::Basic(user, password), refusal })
}

/// A credential helper may be waiting for a person.
fn ask(settings: Vec<u8>, key: String) -> std::result::Result<DockerCredential, Failure> {
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || _ = answer.send(get_credential_from_reader(&settings[..], &key)));
    answered.recv_timeout(HELPER_PATIENCE).unwrap_or(Err(Failure::HelperCommunicationError))
}

/// Some tools write a field that they have no value for as an empty string.
fn without_blanks(settings: &[u8]) -> Vec<u8> {
    let Ok(mut parsed) = serde_json::from_slice::<serde_json::Value>(settings) else {
        return settings.into();
    };
    let logins = parsed.get_mut("auths").and_then(|it| it.as_object_mut());
    for login in
        logins.into_iter().flat_map(|it| it.values_mut()).filter_map(|it| it.as_object_mut())
    {
        login.retain(|_, value| value != "");
    }
    parsed.to_string().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blank_field_is_no_field() {
        for login in [
            r#""auth": "dTpw", "identitytoken": """#,
            r#""auth": "", "username": "u", "password": "p""#,
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, format!(r#"{{"auths": {{"r.example": {{{login}}}}}}}"#)).unwrap();
            let found = find("r.example", Some(file.path())).unwrap().auth;
            assert_eq!(found, RegistryAuth::Basic("u".into(), "p".into()), "{login}");
        }
    }
}
