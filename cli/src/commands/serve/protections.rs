//! Refuses to start in an environment that asks vllm-router or SMG for a protection. An unknown flag
//! or key is an error by itself, but an unknown variable would be ignored, and leave the door open.

use std::{env, fs, path::Path};

use anyhow::bail;

use super::other_routers::lacking;

/// vllm-router also reads this variable from a `.env` file.
const VALIDATION_URLS: &str = "API_KEY_VALIDATION_URLS";
/// Each stands for the flag of the same name. All but the first are SMG's.
const VARIABLES: [&str; 5] =
    [VALIDATION_URLS, "CONTROL_PLANE_API_KEYS", "JWT_ISSUER", "JWT_AUDIENCE", "JWT_JWKS_URI"];

pub(super) fn check_environment() -> anyhow::Result<()> {
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        // Kubernetes sets such variables for each Service, whatever its name.
        if name.contains("_SERVICE_") || name.contains("_PORT") {
            continue;
        }
        // Someone may have put our prefix before a flag that we lack.
        let setting = name.strip_prefix("KVGATE_").or(VARIABLES.contains(&&*name).then_some(&name));
        if let Some(setting) = setting.filter(|_| !value.to_string_lossy().trim().is_empty()) {
            refuse_if_lacking(setting, &name)?;
        }
    }
    // As in vllm-router, the nearest file counts, and a variable overrides it even if it is empty.
    let folder = env::current_dir().unwrap_or_default();
    let file = folder.ancestors().map(|folder| folder.join(".env")).find(|path| path.is_file());
    match file.filter(|file| env::var_os(VALIDATION_URLS).is_none() && sets(file, VALIDATION_URLS))
    {
        Some(file) => {
            refuse_if_lacking(VALIDATION_URLS, &format!("{VALIDATION_URLS} in {}", file.display()))
        }
        None => Ok(()),
    }
}

fn refuse_if_lacking(setting: &str, source: &str) -> anyhow::Result<()> {
    let flag = format!("--{}", setting.to_lowercase().replace('_', "-"));
    if let Some((router, advice)) = lacking(&flag) {
        bail!("{source} is a setting of {router} that kvgate does not have: {advice}");
    }
    Ok(())
}

/// Whether a `.env` file gives the variable a value.
fn sets(file: &Path, variable: &str) -> bool {
    let bytes = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let mut assignments =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
    assignments.any(|(name, value)| {
        let value = value.trim_start_matches([' ', '\t', '"', '\'']);
        name.trim().trim_start_matches("export ").trim() == variable
            && !(value.is_empty() || value.starts_with('#'))
    })
}
