//! Schema resolution, as Avro's specification has it. tests/interop compares its verdicts with the Java library's.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;

use super::{Avro, Field, Named, Type, TypeId};
use crate::incompatibility::{Verdict, broken, require, take_step, within};
use crate::limits::{MAX_COMPARISON_STEPS, Steps};

struct Comparison<'a> {
    reader: &'a Avro,
    writer: &'a Avro,
    /// Of pairs of records. One that is still being compared counts as compatible, which ends a recursion.
    verdicts: HashMap<(TypeId, TypeId), Verdict>,
    steps: Steps,
}

fn same_name(reader: &Named, writer: &Named) -> Verdict {
    let is_same =
        reader.short_name() == writer.short_name() || reader.aliases.contains(&writer.full_name);
    require(is_same, "NAME_MISMATCH", || {
        format!(
            "the reader's {} has no alias for the writer's {}",
            reader.full_name, writer.full_name
        )
    })
}

impl Avro {
    pub fn can_read(&self, writer: &Self) -> Verdict {
        let mut comparison = Comparison {
            reader: self,
            writer,
            verdicts: HashMap::new(),
            steps: Steps::new(MAX_COMPARISON_STEPS),
        };
        comparison.compare(self.root, writer.root, 0)
    }
}

impl Comparison<'_> {
    fn compare(&mut self, read: TypeId, written: TypeId, depth: usize) -> Verdict {
        use Type::*;
        take_step(&mut self.steps, depth)?;
        match (&self.reader.types[read], &self.writer.types[written]) {
            (_, Union(branches)) => branches
                .iter()
                .try_for_each(|&it| self.compare(read, it, depth + 1)),
            (Union(branches), writer) => {
                let mut nearest = broken(
                    "MISSING_UNION_BRANCH",
                    format!("the reader's union has no branch for {}", writer.name()),
                );
                for &branch in branches {
                    match self.compare(branch, written, depth + 1) {
                        Ok(()) => return Ok(()),
                        refusal if self.reader.types[branch].name() == writer.name() => {
                            nearest = refusal
                        }
                        Err(_) => {}
                    }
                }
                nearest
            }
            (Array(reader), Array(writer)) | (Map(reader), Map(writer)) => {
                self.compare(*reader, *writer, depth + 1)
            }
            (Record(reader, fields), Record(writer, written_fields)) => {
                same_name(reader, writer)?;
                if let Some(known) = self.verdicts.get(&(read, written)) {
                    return known.clone();
                }
                self.verdicts.insert((read, written), Ok(()));
                let verdict = self.compare_fields(fields, written_fields, depth);
                self.verdicts.insert((read, written), verdict.clone());
                verdict
            }
            (
                Enum {
                    named,
                    symbols,
                    has_default,
                },
                Enum {
                    named: writer,
                    symbols: written,
                    ..
                },
            ) => {
                same_name(named, writer)?;
                self.steps.take(symbols.len() + written.len());
                let known = HashSet::<_>::from_iter(symbols);
                match written
                    .iter()
                    .find(|it| !has_default && !known.contains(it))
                {
                    Some(symbol) => broken(
                        "MISSING_ENUM_SYMBOLS",
                        format!("the reader's enum lacks {symbol}, and has no default"),
                    ),
                    None => Ok(()),
                }
            }
            (
                Fixed { named, size, .. },
                Fixed {
                    named: writer,
                    size: written,
                    ..
                },
            ) => {
                same_name(named, writer)?;
                require(size == written, "FIXED_SIZE_MISMATCH", || {
                    format!("the reader's size is {size}, and the writer's {written}")
                })
            }
            (Long, Int)
            | (Float, Int | Long)
            | (Double, Int | Long | Float)
            | (Bytes(_), String)
            | (String, Bytes(_)) => Ok(()),
            (reader, writer) => require(
                discriminant(reader) == discriminant(writer),
                "TYPE_MISMATCH",
                || {
                    format!(
                        "the reader's {} cannot read the writer's {}",
                        reader.name(),
                        writer.name()
                    )
                },
            ),
        }
    }

    fn compare_fields(&mut self, read: &[Field], written: &[Field], depth: usize) -> Verdict {
        self.steps.take(read.len() + written.len());
        let by_name = HashMap::<_, _>::from_iter(written.iter().map(|it| (&it.name, it.of)));
        for field in read {
            let verdict = match [&field.name]
                .into_iter()
                .chain(&field.aliases)
                .find_map(|it| by_name.get(it))
            {
                Some(&written) => self.compare(field.of, written, depth + 1),
                None => require(
                    field.default.is_some(),
                    "READER_FIELD_MISSING_DEFAULT_VALUE",
                    || "the writer lacks this field, and the reader has no default for it".into(),
                ),
            };
            within(&field.name, verdict)?;
        }
        Ok(())
    }
}
