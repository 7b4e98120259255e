//! What would run for a tensor, as text or as a graph.

use std::fmt::{self, Write};

use latens_runtime::ExplainedLaunch;

use crate::record::call;
use crate::{Result, Tensor};

/// The launches that would compute a tensor. It prints as text, and with `{:#}` each launch's source follows it.
#[derive(Clone, Debug)]
pub struct Explanation {
    heading: String,
    launches: Vec<ExplainedLaunch>,
}

impl Tensor {
    /// Tells what would run for this tensor: which calls fuse, on which stream and into what code, the bytes that each
    /// launch moves, and why each kernel ends where it does. It runs nothing and never waits.
    ///
    /// It covers the latest 16,000 or so ops since the last read or `flush`, and any tensors that they need to have
    /// recomputed. For a sharded tensor, it covers this process's first piece. A [trace](crate#seeing-inside) shows
    /// all that really ran.
    ///
    /// ```
    /// # use latens::{AsyncLevel, Device, Tensor};
    /// # let device = Device::auto()?.isolated()?;
    /// # device.set_async_level(AsyncLevel::Deferred);
    /// let x = Tensor::new(vec![0.5_f32; 1000], &device)?;
    /// let plan = (2.0 * &x).exp()?.sum(..)?.explain()?;
    /// assert_eq!(plan.launches(), 1);
    /// println!("{plan}");
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn explain(&self) -> Result<Explanation> {
        call("explain", || {
            let launches = self.first_value().explain()?;
            let state = match launches.len() {
                0 if self.known_shape().is_none() => "its ops are planned once their shapes are known".into(),
                0 if self.is_resident() => "it is computed".into(),
                0 => "it is data from the host, or the worker already has its ops".into(),
                1 => "1 launch".into(),
                count => format!("{count} launches"),
            };
            let state = match launches.iter().filter(|launch| launch.is_handed_over).count() {
                0 => state,
                count => format!("{state}, of which the worker already has {count}"),
            };
            let shape = self.known_shape().map_or("of unknown shape".into(), |shape| format!("{shape:?}"));
            Ok(Explanation { heading: format!("{} {shape} on {}: {state}", self.dtype(), self.device()), launches })
        })
    }
}

impl Explanation {
    /// The number of kernels, copies and library calls.
    pub fn launches(&self) -> usize {
        self.launches.len()
    }

    /// What those read and write, in all.
    pub fn bytes_moved(&self) -> usize {
        self.launches.iter().map(|launch| launch.bytes).sum()
    }

    /// A graph of the launches and the tensors between them, for Graphviz's `dot`.
    pub fn graphviz(&self) -> String {
        let mut text = format!("digraph {{\n  label={};\n  labelloc=t;\n", quoted(&self.heading));
        for (at, launch) in self.launches.iter().enumerate() {
            let calls = launch.calls.iter().map(|call| format!("{} at {}\n", call.op, call.location));
            let label = format!("{}\n{}", title(at, launch), String::from_iter(calls));
            _ = writeln!(text, "  k{at} [shape=box, label={}];", quoted(&label));
            for (id, tensor) in &launch.reads {
                _ = writeln!(text, "  t{id} [label={}];\n  t{id} -> k{at};", quoted(tensor));
            }
            for (id, tensor) in &launch.writes {
                _ = writeln!(text, "  t{id} [label={}];\n  k{at} -> t{id};", quoted(tensor));
            }
        }
        text + "}\n"
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.heading)?;
        for (at, launch) in self.launches.iter().enumerate() {
            write!(f, "\n{}", title(at, launch))?;
            launch.reads.iter().try_for_each(|(id, tensor)| write!(f, "\n  reads t{id}: {tensor}"))?;
            launch.calls.iter().try_for_each(|call| write!(f, "\n  {} at {}", call.op, call.location))?;
            launch.writes.iter().try_for_each(|(id, tensor)| write!(f, "\n  writes t{id}: {tensor}"))?;
            launch.ending.iter().try_for_each(|reason| write!(f, "\n  ends because {reason}"))?;
            for line in launch.source.as_deref().filter(|_| f.alternate()).unwrap_or_default().lines() {
                write!(f, "\n  | {line}")?;
            }
        }
        Ok(())
    }
}

fn title(at: usize, launch: &ExplainedLaunch) -> String {
    format!("{}. {}, on stream {}, {} bytes", at + 1, launch.kind, launch.stream, launch.bytes)
}

/// A string of the DOT language that shows as `text`, whatever a user's path holds.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\l"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_cannot_end_its_label_or_start_an_escape() {
        assert_eq!(super::quoted("C:\\Notes\\\"]; a &lt; b\n"), r#""C:\\Notes\\\"]; a &amp;lt; b\l""#);
    }
}
