//! The tools that read and write files. No shell sees their paths or contents.

use bstr::ByteSlice;
use tonic::{Status, Streaming};
use turnpoint_proto::{
    MAX_CHUNK_BYTES,
    v1::{DownloadRequest, DownloadResponse, UploadRequest},
};

use super::tools::{Outcome, Tools, reason};

/// An edit holds its file in memory, and the sandbox chooses the file's size.
const MAX_EDIT_BYTES: usize = 256 << 20;

impl Tools<'_> {
    pub async fn write(&mut self, path: &str, content: &[u8]) -> Result<(), Status> {
        let (sandbox, path) = (self.sandbox.clone(), path.to_owned());
        let mut messages = vec![UploadRequest { sandbox, path, ..UploadRequest::default() }];
        let piece = |data: &[u8]| UploadRequest { data: data.to_vec(), ..UploadRequest::default() };
        messages.extend(content.chunks(MAX_CHUNK_BYTES).map(piece));
        messages.push(UploadRequest { last: true, ..UploadRequest::default() });
        self.client.upload(tokio_stream::iter(messages)).await.map(drop)
    }

    pub async fn read(&mut self, path: &str) -> Result<(), Status> {
        let mut pieces = self.download(path).await?;
        while pieces.message().await?.is_some() {}
        Ok(())
    }

    pub async fn edit(
        &mut self,
        path: &str,
        old: &str,
        new: &str,
        all: bool,
    ) -> Result<Outcome, Status> {
        let content = match self.content(path).await {
            Ok(Some(content)) => content,
            Ok(None) => return Ok(Err("the file is too large to edit".to_owned())),
            // Replacing nothing is how an edit makes a new file.
            Err(status) if old.is_empty() && reason(&status) == "NOT_FOUND" => Vec::new(),
            Err(status) => return Err(status),
        };
        match edited(&content, old, new, all) {
            Ok(content) => self.write(path, &content).await.map(Ok),
            Err(why) => Ok(Err(why)),
        }
    }

    async fn content(&mut self, path: &str) -> Result<Option<Vec<u8>>, Status> {
        let mut pieces = self.download(path).await?;
        let mut content = Vec::new();
        while let Some(piece) = pieces.message().await? {
            content.extend(piece.data);
            if content.len() > MAX_EDIT_BYTES {
                return Ok(None);
            }
        }
        Ok(Some(content))
    }

    async fn download(&mut self, path: &str) -> Result<Streaming<DownloadResponse>, Status> {
        let (sandbox, path) = (self.sandbox.clone(), path.to_owned());
        let request = DownloadRequest { sandbox, path, ..DownloadRequest::default() };
        Ok(self.client.download(request).await?.into_inner())
    }
}

fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>, String> {
    if old.is_empty() && !content.is_empty() {
        return Err("the file to be made already exists".to_owned());
    }
    match content.find_iter(old).count() {
        0 => Err("the text to replace is not in the file".to_owned()),
        times @ 2.. if !all => Err(format!("the text to replace is in the file {times} times")),
        _ => Ok(content.replace(old, new)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_needs_one_match_unless_it_replaces_all() {
        assert_eq!(edited(b"a \xff b", "b", "$0", false).unwrap(), b"a \xff $0");
        assert_eq!(edited(b"a a", "a", "aa", true).unwrap(), b"aa aa");
        assert!(edited(b"a a", "a", "b", false).unwrap_err().contains("2 times"));
        assert!(edited(b"a", "b", "c", true).unwrap_err().contains("not in the file"));
    }

    #[test]
    fn replacing_nothing_fills_only_an_empty_file() {
        assert_eq!(edited(b"", "", "new", false).unwrap(), b"new");
        assert!(edited(b"old", "", "new", true).unwrap_err().contains("already exists"));
    }
}
