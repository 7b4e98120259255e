//! The download cache, against a server of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use latens::Result;

use crate::gpt2::source::Source;
use crate::support::{Folder, assert_fails};

/// A hub that gives each of these replies once: a status, the length that it claims, and a body.
fn hub(cache: &Folder, replies: &'static [(u16, usize, &str)]) -> Result<Source> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        for ((status, len, body), stream) in replies.iter().zip(listener.incoming().flatten()) {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            _ = write!(&stream, "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n{body}");
        }
    });
    Ok(Source::Hub { url, cache: cache.path("owner/model") })
}

fn fetch(source: &Source) -> Result<String> {
    source.read("file", |path| Ok(fs::read_to_string(path)?))
}

#[test]
fn only_a_whole_download_is_kept() -> Result<()> {
    let cache = Folder::empty()?;
    let source = hub(&cache, &[(200, 20, "a part of it"), (200, 5, "whole"), (200, 5, "again")])?;
    assert_fails(fetch(&source), &["cannot download", "Try again"]);
    assert_eq!([fetch(&source)?, fetch(&source)?], ["whole"; 2]);
    assert_eq!(fs::read_dir(cache.path("owner/model"))?.count(), 1);
    Ok(())
}

#[test]
fn a_model_that_is_not_there_is_told_from_a_failing_server() -> Result<()> {
    let cache = Folder::empty()?;
    let source = hub(&cache, &[(404, 0, ""), (503, 0, "")])?;
    assert_fails(fetch(&source), &["404", "a public model"]);
    assert_fails(fetch(&source), &["503", "Check the network"]);
    assert!(!cache.path("owner").exists());
    Ok(())
}
