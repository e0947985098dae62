//! Between the catalog's values and PostgreSQL's. Its text cannot hold a NUL, so that is stored as the
//! characters 1 and 2, and 1 is doubled.

use std::{borrow::Cow, error::Error};

use bytes::BytesMut;
use rusqlite::types::Value;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

type Result<T> = std::result::Result<T, Box<dyn Error + Sync + Send>>;

#[derive(Debug)]
pub struct Given<'a>(pub &'a Value);

pub struct Read(pub Value);

impl ToSql for Given<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull> {
        match self.0 {
            Value::Null => Ok(IsNull::Yes),
            Value::Integer(number) if *kind == Type::BOOL => (*number != 0).to_sql(kind, out),
            Value::Integer(number) => number.to_sql_checked(kind, out),
            Value::Real(number) => number.to_sql_checked(kind, out),
            Value::Text(text) => escaped(text).to_sql_checked(kind, out),
            Value::Blob(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Read {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self> {
        Ok(Self(match *kind {
            Type::BOOL => bool::from_sql(kind, raw)?.into(),
            Type::INT4 => i32::from_sql(kind, raw)?.into(),
            Type::INT8 => i64::from_sql(kind, raw)?.into(),
            Type::FLOAT8 => f64::from_sql(kind, raw)?.into(),
            Type::TEXT => unescaped(<&str>::from_sql(kind, raw)?).into(),
            _ => raw.to_vec().into(),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self> {
        Ok(Self(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn escaped(text: &str) -> Cow<'_, str> {
    match text.contains('\0') || text.contains('\x01') {
        true => text.replace('\x01', "\x01\x01").replace('\0', "\x01\x02").into(),
        false => text.into(),
    }
}

fn unescaped(text: &str) -> String {
    match text.contains('\x01') {
        true => Vec::from_iter(text.split("\x01\x01").map(|it| it.replace("\x01\x02", "\0")))
            .join("\x01"),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_as_it_was() {
        for number in 0..4_u32.pow(6) {
            let text =
                String::from_iter((0..6).map(|at| char::from((number >> (2 * at)) as u8 & 3)));
            assert!(!escaped(&text).contains('\0'));
            assert_eq!(unescaped(&escaped(&text)), text);
        }
    }
}
