//! An order for a tape that several threads have written, so that its cotangents add up alike on every run.

use super::recording::{Entry, Recording};

impl Recording {
    /// Keeps the entries that the results depend on, each after those of its inputs, in an order that follows from the
    /// graph alone.
    pub fn sort_by_structure(&mut self) {
        let mut makers = vec![None; self.slots];
        for (at, entry) in self.entries.iter().enumerate() {
            makers[entry.results.clone()].fill(Some(at));
        }
        let mut unvisited = Vec::from_iter(self.entries.drain(..).map(Some));
        // The path of a depth-first search: each entry, and how many of its inputs have been followed.
        let mut path: Vec<(Entry, usize)> = Vec::new();
        let mut start = |slot: usize| makers[slot].and_then(|at| unvisited[at].take()).map(|entry| (entry, 0));
        for &(result, _) in self.ends.results.iter().flatten() {
            path.extend(start(result));
            while let Some((entry, followed)) = path.pop() {
                let Some(input) = self.inputs[entry.inputs.clone()].get(followed) else {
                    self.entries.push(entry);
                    continue;
                };
                let maker = input.source.and_then(|source| start(source.slot));
                path.push((entry, followed + 1));
                path.extend(maker);
            }
        }
        unvisited.into_iter().flatten().for_each(|entry| self.release(entry));
    }
}
