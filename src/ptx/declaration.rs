//! Declarations of registers, variables and parameters.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Cursor, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    Generic,
    Global,
    Shared,
    /// Shared memory of any block of the cluster.
    Cluster,
    Local,
    Const,
    Param,
    Register,
}

impl Space {
    pub fn named(modifier: &str) -> Option<Self> {
        Some(match modifier {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "shared::cluster" => Self::Cluster,
            "local" => Self::Local,
            "const" => Self::Const,
            "param" | "param::entry" | "param::func" => Self::Param,
            "reg" => Self::Register,
            _ => return None,
        })
    }
}

/// The space as a modifier, with its dot.
impl fmt::Display for Space {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Generic => "",
            Self::Global => ".global",
            Self::Shared => ".shared",
            Self::Cluster => ".shared::cluster",
            Self::Local => ".local",
            Self::Const => ".const",
            Self::Param => ".param",
            Self::Register => ".reg",
        })
    }
}

/// The width of a type modifier such as `u32`.
pub fn type_bits(modifier: &str) -> Option<u8> {
    Some(match modifier {
        "pred" => 1,
        "b8" | "u8" | "s8" => 8,
        "b16" | "u16" | "s16" | "f16" | "bf16" => 16,
        "b32" | "u32" | "s32" | "f32" | "tf32" | "f16x2" | "bf16x2" => 32,
        "b64" | "u64" | "s64" | "f64" => 64,
        "b128" => 128,
        _ => return None,
    })
}

/// One declared name. A statement such as `.reg .b32 a, b;` gives several.
#[derive(Clone, Copy, Debug)]
pub struct Declaration<'a> {
    pub name: &'a str,
    pub space: Space,
    /// The text before the name: linkage, space, alignment and type.
    pub prefix: &'a str,
    /// The text after the name: dimensions and initialiser.
    pub suffix: &'a str,
    /// The element's type without its dot; empty for a texture or surface reference.
    pub element: &'a str,
    pub is_vector: bool,
    pub is_extern: bool,
    /// A parameter that the compiler marked `.ptr`.
    pub is_pointer: bool,
    pub align: u64,
    /// In bytes; `None` for `name[]`.
    pub size: Option<u64>,
    /// `%r<8>` declares `%r0` to `%r7`.
    pub numbered: Option<u64>,
}

impl<'a> Declaration<'a> {
    /// The names that a directive declares: none if it is some other directive.
    pub fn parse_statement(text: &'a str) -> Result<Vec<Self>, String> {
        let mut cursor = Cursor::new(text);
        let Some(shape) = Self::parse_prefix(&mut cursor)? else { return Ok(Vec::new()) };
        let mut declared = vec![shape.parse_name(&mut cursor)?];
        while cursor.eat(b',') {
            declared.push(shape.parse_name(&mut cursor)?);
        }
        Ok(declared)
    }

    /// A parenthesised parameter list, if one stands at the cursor.
    pub fn parse_list(cursor: &mut Cursor<'a>) -> Result<Vec<Self>, String> {
        let mut list = Vec::new();
        if cursor.eat(b'(') {
            while !cursor.eat(b')') {
                let shape = Self::parse_prefix(cursor)?.ok_or("expected a parameter")?;
                list.push(shape.parse_name(cursor)?);
                cursor.eat(b',');
            }
        }
        Ok(list)
    }

    pub fn bits(&self) -> u8 {
        type_bits(self.element).unwrap_or(64)
    }

    fn parse_prefix(cursor: &mut Cursor<'a>) -> Result<Option<Self>, String> {
        let start = cursor.rest();
        let (mut space, mut element, mut lanes, mut align) = (None, "", 1, None);
        let (mut is_extern, mut is_pointer) = (false, false);
        while let Some(word) = cursor.dotted() {
            for modifier in word.split('.') {
                match modifier {
                    "extern" => is_extern = true,
                    "ptr" => is_pointer = true,
                    // After `.ptr`, the space and the alignment describe what is pointed to.
                    "align" => align = Some(cursor.natural()?).filter(|_| !is_pointer).or(align),
                    "attribute" => cursor.skip_past(b')')?,
                    "v2" | "v4" | "v8" => lanes = u64::from(modifier.as_bytes()[1] - b'0'),
                    _ if type_bits(modifier).is_some() => element = modifier,
                    _ => space = space.or(Space::named(modifier)),
                }
            }
        }
        if align.is_some_and(|align| !align.is_power_of_two() || align > 1 << 30) {
            return Err("an alignment is not a power of two below 2^31".into());
        }
        let size = lanes * u64::from(type_bits(element).unwrap_or(64).div_ceil(8));
        Ok(space.map(|space| Self {
            name: "",
            space,
            prefix: consumed(start, cursor),
            suffix: "",
            element,
            is_vector: lanes > 1,
            is_extern,
            is_pointer,
            align: align.unwrap_or(size),
            size: Some(size),
            numbered: None,
        }))
    }

    fn parse_name(mut self, cursor: &mut Cursor<'a>) -> Result<Self, String> {
        self.name = cursor.word()?;
        let start = cursor.rest();
        if cursor.eat(b'<') {
            self.numbered = Some(cursor.natural()?);
            cursor.expect(b'>')?;
        }
        while cursor.eat(b'[') {
            let length = if cursor.peek() == Some(Token::Mark(b']')) { None } else { Some(cursor.integer()? as u64) };
            self.size = self.size.zip(length).map(|(size, length)| size.saturating_mul(length));
            cursor.expect(b']')?;
        }
        if self.size.is_some_and(|size| size > 1 << 46) {
            return Err(format!("`{}` is larger than any memory", self.name));
        }
        let has_initialiser = cursor.peek() == Some(Token::Mark(b'='));
        self.suffix = if has_initialiser { start.trim_end_matches(';') } else { consumed(start, cursor) };
        Ok(self)
    }
}

fn consumed<'a>(start: &'a str, cursor: &Cursor<'a>) -> &'a str {
    start[..start.len() - cursor.rest().len()].trim_end()
}
