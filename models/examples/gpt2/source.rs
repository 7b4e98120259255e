//! Finds a model's files: in a folder, in the download cache, or on Hugging Face.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use indicatif::{ProgressBar, ProgressStyle};
use latens::{Error, ErrorKind, Result};
use ureq::tls::{RootCerts, TlsConfig};

const PATIENCE: Duration = Duration::from_secs(120);

pub enum Source {
    Folder(PathBuf),
    /// The files under `url`, each of which is downloaded into `cache` once.
    Hub {
        url: String,
        cache: PathBuf,
    },
}

impl Source {
    /// The folder `model` if there is one, and else the model with that name.
    pub fn find(model: &str) -> Result<Source> {
        if Path::new(model).is_dir() {
            return Ok(Source::Folder(model.into()));
        }
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if Path::new(model).exists() || !model.split_once('/').is_some_and(|(a, b)| is_word(a) && is_word(b)) {
            let message = format!("{model:?} is neither a folder nor a name like distilbert/distilgpt2");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let home = home.ok_or_else(|| Error::new(ErrorKind::Io, "there is no folder for downloads; set HF_HOME"))?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = format!("{}/{model}/resolve/main", endpoint.to_string_lossy().trim_end_matches('/'));
        Ok(Source::Hub { url, cache: home.join("latens").join(model) })
    }

    /// What `parse` makes of the file `name`. An error names the file.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let (Source::Folder(folder) | Source::Hub { cache: folder, .. }) = self;
        let path = folder.join(name);
        match self {
            _ if path.is_file() => {}
            Source::Hub { url, .. } => download(&format!("{url}/{name}"), folder, name)?,
            Source::Folder(_) => {
                let needs = "a model's folder has config.json, tokenizer.json and model.safetensors";
                return Err(Error::new(ErrorKind::Io, format!("{} has no {name}; {needs}", folder.display())));
            }
        }
        parse(&path).map_err(|error| {
            let (path, cause) = (path.display().to_string(), error.to_string());
            let named = if cause.contains(&path) { cause } else { format!("{path}: {cause}") };
            let is_bad_copy = error.kind() == ErrorKind::Io && matches!(self, Source::Hub { .. });
            Error::new(error.kind(), named + if is_bad_copy { ". Delete the file to download it again" } else { "" })
        })
    }
}

/// The file gets its name only when it is whole.
fn download(url: &str, folder: &Path, name: &str) -> Result<()> {
    let fail = |cause: &dyn ToString, advice: &str| {
        Error::new(ErrorKind::Io, format!("cannot download {url}: {}. {advice}", cause.to_string()))
    };
    let body = match agent().get(url).call() {
        Ok(response) => response.into_body(),
        Err(error @ ureq::Error::StatusCode(401 | 403 | 404)) => {
            return Err(fail(&error, "--model must be a folder, or a public model that has this file"));
        }
        Err(error) => return Err(fail(&error, "Check the network, or give --model a folder")),
    };
    let store = || {
        fs::create_dir_all(folder)?;
        let (whole, partial) = (folder.join(name), folder.join(format!("{name}.part")));
        let mut file = File::options().create(true).append(true).open(&partial)?;
        // Another process may be downloading the same file.
        file.lock()?;
        if whole.is_file() {
            return Ok(());
        }
        file.set_len(0)?;
        eprintln!("Downloading {}", whole.display());
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        io::copy(&mut bar.with_style(style.map_err(io::Error::other)?).wrap_read(body.into_reader()), &mut file)?;
        file.sync_all()?;
        fs::rename(partial, whole)
    };
    store().map_err(|error| fail(&error, &format!("Try again, or set HF_HOME if {} is at fault", folder.display())))
}

/// A client that trusts the system's certificates.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the files are public and it builds quickly")]
fn agent() -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let config = ureq::Agent::config_builder().tls_config(tls.build());
    config.timeout_connect(Some(PATIENCE / 4)).timeout_per_read(Some(PATIENCE)).build().into()
}
