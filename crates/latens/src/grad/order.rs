//! An order for a tape that several threads have written, so that its cotangents add up alike on every run.

use super::tape::Entry;

/// The entries that `results` depend on, each after those of its inputs, in an order that follows from the graph alone.
pub fn by_structure(entries: Vec<Entry>, slots: usize, results: impl Iterator<Item = usize>) -> Vec<Entry> {
    let mut makers = vec![None; slots];
    for (at, entry) in entries.iter().enumerate() {
        makers[entry.results.clone()].fill(Some(at));
    }
    let mut unvisited = Vec::from_iter(entries.into_iter().map(Some));
    let mut ordered = Vec::new();
    // The path of a depth-first search: each entry, and how many of its inputs have been followed.
    let mut path: Vec<(Entry, usize)> = Vec::new();
    let mut start = |slot: usize| makers[slot].and_then(|at| unvisited[at].take()).map(|entry| (entry, 0));
    for result in results {
        path.extend(start(result));
        while let Some((entry, followed)) = path.pop() {
            let Some(input) = entry.inputs.get(followed) else {
                ordered.push(entry);
                continue;
            };
            let maker = input.and_then(|source| start(source.slot));
            path.push((entry, followed + 1));
            path.extend(maker);
        }
    }
    ordered
}
