//! Tells the engine when a lower-priority file comes or goes.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use super::core::{Claims, Handle};

pub async fn follow(claims: Arc<Claims>, core: Handle) {
    let mut known: BTreeMap<PathBuf, Option<bool>> = BTreeMap::new();
    loop {
        if known.is_empty() {
            claims.files.posted().await;
        }
        let mut news = Vec::new();
        for (path, held) in claims.files.take() {
            if held {
                known.insert(path, None);
            } else {
                known.remove(&path);
            }
        }
        let paths: Vec<_> = known.keys().cloned().collect();
        let look = move || paths.iter().map(|path| path.exists()).collect::<Vec<_>>();
        let Ok(found) = tokio::task::spawn_blocking(look).await else {
            return;
        };
        for ((path, before), exists) in known.iter_mut().zip(found) {
            if before.replace(exists) != Some(exists) {
                news.push((path.clone(), exists));
            }
        }
        if !news.is_empty() {
            drop(core.call(move |core| core.note_files(&news)));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
