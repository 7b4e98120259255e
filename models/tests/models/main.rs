//! Tests of the models, and of the examples' own code. Only those of `published` download anything.

mod checkpoints;
mod decoding;
mod downloads;
mod folders;
mod published;
mod support;
mod training;

#[path = "../../examples/gpt2"]
mod gpt2 {
    pub mod generate;
    pub mod pretrained;
    pub mod source;
}

#[path = "../../examples/train"]
mod train {
    pub mod checkpoint;
    pub mod run;
    pub mod sample;
    pub mod settings;
    pub mod text;
}
