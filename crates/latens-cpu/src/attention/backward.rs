//! The backward pass. Each tile's weights are made again from its scores and the rows' statistics.
//!
//! A tile adds to the cotangents of its queries and to those of its keys and values. A thread that has a whole head
//! does both at once. Otherwise each tile is made twice, once for each. Both ways add the same terms in the same order.

use std::ops::Range;

use latens_ir::Result;
use latens_ir::attention::Sizes;

use super::rows::{Rows, Tile};
use super::softmax::{self, Float};
use super::{Operands, Place, TILE_KEYS, TILE_ROWS, tile, tiles};
use crate::threads;

/// The most that a thread keeps of the cotangents of keys and values.
const MAX_KEPT_BYTES: usize = 8 << 20;
/// The products that a tile takes if it is made once, and if it is made twice.
const PRODUCTS_ONCE: usize = 5;
const PRODUCTS_TWICE: usize = 7;

pub struct Gradients<T> {
    pub centres: Rows<T>,
    pub queries: Rows<T>,
    pub keys: Rows<T>,
    pub values: Rows<T>,
}

/// The tiles that one thread takes, and which cotangents it completes with them.
struct Unit {
    place: Place,
    completes_queries: bool,
    completes_keys: bool,
}

#[derive(Default)]
struct Scratch<T> {
    queries: Tile<T>,
    mixed_grads: Tile<T>,
    /// For each row: its shift, one over its sum, and its centre.
    statistics: Vec<[T; 3]>,
    keys: Tile<T>,
    values: Tile<T>,
    weights: Tile<T>,
    score_grads: Tile<T>,
    query_grads: Tile<T>,
    key_grads: Tile<T>,
    value_grads: Tile<T>,
    mask_row: Vec<T>,
}

pub fn run<T: Float>(operands: &Operands<T>, gradients: &Gradients<T>) -> Result<()> {
    let Sizes { keys, key_size, value_size, .. } = operands.sizes;
    let heads = operands.heads();
    let rows = operands.sizes.rows();
    let threads = threads::count();
    let is_balanced = PRODUCTS_ONCE * heads.next_multiple_of(threads) <= PRODUCTS_TWICE * heads;
    let is_one_tile = rows <= TILE_ROWS && keys <= TILE_KEYS;
    if is_one_tile || (is_balanced && keys * (key_size + value_size) * size_of::<T>() <= MAX_KEPT_BYTES) {
        return operands.share(heads, |head, scratch: &mut Scratch<T>| {
            let place = Place { head, rows: 0..rows, keys: 0..keys };
            scratch.run(operands, gradients, Unit { place, completes_queries: true, completes_keys: true });
        });
    }
    let key_tiles = keys.div_ceil(TILE_KEYS);
    let each = key_tiles + rows.div_ceil(TILE_ROWS);
    operands.share(heads * each, |number, scratch: &mut Scratch<T>| {
        let head = number / each;
        let row_tile = (number % each).checked_sub(key_tiles);
        let place = match row_tile {
            Some(at) => Place { head, rows: tile(at, TILE_ROWS, rows), keys: 0..keys },
            None => Place { head, rows: 0..rows, keys: tile(number % each, TILE_KEYS, keys) },
        };
        let unit = Unit { place, completes_queries: row_tile.is_some(), completes_keys: row_tile.is_none() };
        scratch.run(operands, gradients, unit);
    })
}

impl<T: Float> Scratch<T> {
    fn run(&mut self, operands: &Operands<T>, gradients: &Gradients<T>, unit: Unit) {
        let Sizes { key_size, value_size, .. } = operands.sizes;
        let Place { head, ref keys, .. } = unit.place;
        if unit.completes_keys {
            self.key_grads.clear(keys.len(), key_size);
            self.value_grads.clear(keys.len(), value_size);
        }
        for rows in tiles(unit.place.rows.clone(), TILE_ROWS) {
            self.query_grads.clear(rows.len(), key_size);
            if operands.reach(rows.end - 1) > keys.start {
                self.load_rows(operands, gradients, head, &rows);
            }
            for keys in operands.key_tiles(&rows, keys) {
                self.add_tile(operands, &unit, &Place { head, rows: rows.clone(), keys });
            }
            if unit.completes_queries {
                softmax::scale(self.query_grads.elements(), operands.scale);
                for (at, row) in rows.enumerate() {
                    // SAFETY: it is a result, and one unit completes each query.
                    unsafe { gradients.queries.write(head, row, self.query_grads.row(at)) };
                }
            }
        }
        if unit.completes_keys {
            for (at, key) in keys.clone().enumerate() {
                // SAFETY: they are results, and one unit completes each key.
                unsafe {
                    gradients.keys.write(head, key, self.key_grads.row(at));
                    gradients.values.write(head, key, self.value_grads.row(at));
                }
            }
        }
    }

    fn load_rows(&mut self, operands: &Operands<T>, gradients: &Gradients<T>, head: usize, rows: &Range<usize>) {
        operands.load_queries(head, rows, &mut self.queries);
        operands.mixed.load(head, rows, &mut self.mixed_grads);
        self.statistics.resize(rows.len(), [T::ZERO; 3]);
        for (row, statistics) in rows.clone().zip(&mut self.statistics) {
            operands.statistics.read(head, row, 0, &mut statistics[..2]);
            gradients.centres.read(head, row, 0, &mut statistics[2..]);
        }
    }

    fn add_tile(&mut self, operands: &Operands<T>, unit: &Unit, place: &Place) {
        let keys = operands.keys.view(place.head, &place.keys, &mut self.keys);
        let values = operands.values.view(place.head, &place.keys, &mut self.values);
        operands.score(place, [self.queries.matrix(), keys], &mut self.weights, &mut self.mask_row);
        self.score_grads.resize(place.rows.len(), place.keys.len());
        self.score_grads.set_product(self.mixed_grads.matrix(), values.transposed());
        for (at, &statistics) in self.statistics.iter().enumerate() {
            softmax::differentiate(self.weights.padded_row(at), self.score_grads.padded_row(at), statistics);
        }
        if unit.completes_queries {
            self.query_grads.add_product(0, self.score_grads.matrix(), keys);
        }
        if unit.completes_keys {
            let first = place.keys.start - unit.place.keys.start;
            self.key_grads.add_product(first, self.score_grads.matrix().transposed(), self.queries.matrix());
            self.value_grads.add_product(first, self.weights.matrix().transposed(), self.mixed_grads.matrix());
        }
    }
}
