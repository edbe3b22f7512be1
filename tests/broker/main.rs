//! One broker, through the real binary and its sockets.

mod bad_input;
mod commands;
mod console;
mod contract;
mod damage;
mod doctor;
mod durability;
mod empty_batches;
mod files;
mod full_disk;
mod load;
mod monitoring;
mod mutation;
mod operating;
mod overload;
mod queues;
mod redrive;
mod refusals;
mod repair;
mod requests;
mod security;
mod settings;
mod support;
mod transactions;
mod upgrade;
mod worker;
