//! One contract for every store, and then what is special to each.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::Bytes;
use cairn::aws::Account;
use cairn::config::{Config, Size, Span};
use cairn::store::{self, Store, StoreError};
use cairn_shared::limits::{KIB, MIB};
use cairn_shared::{Failure, Reason};
use cairn_tests::s3::{self, Bucket, Checksums, FakeS3, Fault, Product, RealS3};
use cairn_tests::small_disk::SmallDisk;
use futures::future::try_join_all;
use http::Method;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const EVERY_HABIT: [Checksums; 4] = [Checksums::Checked, Checksums::Ignored, Checksums::Parroted, Checksums::Rejected];

/// Bytes that differ by `seed`, and in which a wrong offset shows.
fn content(seed: usize, length: usize) -> Bytes {
    let period = Sha256::digest(seed.to_le_bytes())[..31].to_vec();
    Bytes::from(period.repeat(length / period.len() + 1)).slice(..length)
}

async fn open_local(folder: &Path) -> Result<Arc<dyn Store>, Failure> {
    let mut config = Config::default();
    config.store.url = format!("file://{}", folder.display());
    store::open(&config).await
}

async fn open_uncached(bucket: &Bucket, retry_for: Span) -> Result<Arc<dyn Store>, Failure> {
    let mut config = bucket.config(Path::new("/nonexistent"));
    config.store.cache_size = Size(0);
    config.store.retry_for = retry_for;
    store::open_as(&config, &s3::account()).await
}

async fn open_cached(bucket: &Bucket, data_dir: &Path, cache_size: Size) -> Result<Arc<dyn Store>, Failure> {
    let mut config = bucket.config(data_dir);
    config.store.cache_size = cache_size;
    store::open_as(&config, &s3::account()).await
}

async fn keys(store: &dyn Store, folder: &str) -> Result<Vec<String>> {
    let mut keys: Vec<String> = Vec::new();
    for _ in 0..100 {
        let page = store.list(folder, keys.last().map(String::as_str)).await?;
        if page.is_empty() {
            return Ok(keys);
        }
        keys.extend(page.into_iter().map(|object| object.key));
    }
    anyhow::bail!("the listing does not end")
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

async fn contract(store: &dyn Store) -> Result<()> {
    assert_eq!(store.list("packs", None).await?, []);
    assert!(matches!(store.fetch("marker").await, Err(StoreError::Missing(key)) if key == "marker"));
    assert!(matches!(store.get("packs/absent", 0..1).await, Err(StoreError::Missing(_))));
    store.delete("packs/absent").await?;

    let began = SystemTime::now() - Duration::from_secs(2);
    let pack = content(0, 18 * MIB);
    let end = pack.len() as u64;
    store.put("packs/large", pack.clone()).await?;
    assert!(store.fetch("packs/large").await? == pack);
    for range in [0..1, 5..70_000, 100..3 * MIB, pack.len() - 1..pack.len(), 0..pack.len()] {
        assert!(store.get("packs/large", range.start as u64..range.end as u64).await? == pack[range]);
    }
    for range in [end - 1..end + 1, end..end + 1, 0..end + 1] {
        assert!(matches!(store.get("packs/large", range).await, Err(StoreError::Truncated(_))));
    }
    let [listed] = &store.list("packs", None).await?[..] else { panic!("one object should be listed") };
    assert_eq!((listed.key.as_str(), listed.size), ("packs/large", end));
    assert!((began..SystemTime::now() + Duration::from_secs(2)).contains(&listed.modified));
    store.delete("packs/large").await?;
    assert!(matches!(store.get("packs/large", 0..1).await, Err(StoreError::Missing(_))));

    // In parallel, each key twice, and beside neighbours that a listing must leave out.
    let names: Vec<_> = (0..20).map(|n| format!("packs/{n:02}")).collect();
    let puts = names.iter().enumerate().map(|(n, name)| store.put(name, content(n, 1 + n * 1000)));
    try_join_all(puts.clone().chain(puts)).await?;
    store.put("marker", "top".into()).await?;
    store.put("packs-old/00", "beside".into()).await?;
    store.remove_unfinished(SystemTime::now() + Duration::from_secs(60)).await?;
    for (n, name) in names.iter().enumerate() {
        assert_eq!(store.fetch(name).await?, content(n, 1 + n * 1000));
    }
    assert_eq!(keys(store, "packs").await?, names);
    assert_eq!(keys(store, "").await?, ["marker"]);
    store.delete("packs/07").await?;
    assert_eq!(store.list("packs", Some("packs/07")).await?[0].key, "packs/08");
    Ok(())
}

#[tokio::test]
async fn a_folder_keeps_the_contract_privately() -> Result<()> {
    let parent = TempDir::new()?;
    let folder = parent.path().join("new/store");
    contract(&*open_local(&folder).await?).await?;
    for file in files(&folder) {
        for path in file.ancestors().take_while(|path| *path != parent.path()) {
            assert_eq!(path.metadata()?.permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn s3_keeps_the_contract_whatever_the_server_does_with_checksums() -> Result<()> {
    for checksums in EVERY_HABIT {
        let server = FakeS3::start(checksums).await?;
        contract(&*open_uncached(&server.bucket, Span::seconds(60)).await?).await?;
        assert!(server.objects().keys().all(|key| key.starts_with("some/prefix/")));
    }
    Ok(())
}

#[tokio::test]
async fn s3_keeps_the_contract_behind_a_cache() -> Result<()> {
    let (server, data_dir) = (FakeS3::start(Checksums::Checked).await?, TempDir::new()?);
    contract(&*open_cached(&server.bucket, data_dir.path(), Size::mib(100)).await?).await
}

async fn real_server_keeps_the_contract(product: Product) -> Result<()> {
    let Some(server) = RealS3::start(product).await? else { return Ok(()) };
    contract(&*open_uncached(&server.bucket, Span::seconds(60)).await?).await?;

    let data_dir = TempDir::new()?;
    let stranger = Account::Keys { id: "dummykey".to_owned(), secret: "wrong".to_owned() };
    let store = store::open_as(&server.bucket.config(data_dir.path()), &stranger).await?;
    let message = store.put("packs/refused", "x".into()).await.unwrap_err().to_string();
    assert!(message.contains("403") && message.contains("credentials"), "{message}");
    Ok(())
}

#[tokio::test]
async fn minio_keeps_the_contract() -> Result<()> {
    real_server_keeps_the_contract(Product::Minio).await
}

#[tokio::test]
async fn seaweedfs_keeps_the_contract() -> Result<()> {
    real_server_keeps_the_contract(Product::SeaweedFs).await
}

#[tokio::test]
async fn a_large_folder_is_listed_in_pages() -> Result<()> {
    let folder = TempDir::new()?;
    let store = open_local(folder.path()).await?;
    store.put("packs/00000", "x".into()).await?;
    let names: Vec<_> = (0..10_050).map(|n| format!("packs/{n:05}")).collect();
    for name in &names[1..] {
        fs::hard_link(folder.path().join(&names[0]), folder.path().join(name))?;
    }
    assert!(store.list("packs", None).await?.len() < names.len());
    assert_eq!(keys(&*store, "packs").await?, names);
    Ok(())
}

#[tokio::test]
async fn a_full_disk_is_named_and_leaves_nothing_behind() -> Result<()> {
    let disk = SmallDisk::mount(MIB).await?;
    let store = open_local(&disk.path).await?;
    let failure = Failure::from(store.put("packs/large", content(0, 2 * MIB)).await.unwrap_err());
    assert_eq!(failure.reason, Reason::StoreFull);
    assert!(failure.message.contains("free some space"), "{failure}");
    assert_eq!(files(&disk.path), [] as [PathBuf; 0]);
    Ok(store.put("packs/small", content(0, 900 * KIB)).await?)
}

#[tokio::test]
async fn only_old_unfinished_files_are_removed() -> Result<()> {
    let folder = TempDir::new()?;
    let store = open_local(folder.path()).await?;
    store.put("marker", "x".into()).await?;
    let [old, new] = ["unfinished/old", "unfinished/new"].map(|name| folder.path().join(name));
    fs::File::create(&old)?.set_modified(SystemTime::UNIX_EPOCH)?;
    fs::File::create(&new)?;
    store.remove_unfinished(SystemTime::now() - Duration::from_secs(60)).await?;
    assert_eq!((old.exists(), new.exists()), (false, true));
    Ok(())
}

#[tokio::test]
async fn a_folder_that_vanished_is_an_outage_and_not_lost_data() -> Result<()> {
    let folder = TempDir::new()?;
    let store = open_local(folder.path()).await?;
    store.put("packs/a", "x".into()).await?;
    folder.close()?;
    assert!(matches!(store.fetch("packs/a").await, Err(StoreError::Unavailable(_))));
    assert!(matches!(store.put("packs/b", "x".into()).await, Err(StoreError::Unavailable(_))));
    Ok(())
}

#[tokio::test]
async fn put_returns_only_when_the_server_holds_the_very_bytes() -> Result<()> {
    for checksums in EVERY_HABIT {
        let server = FakeS3::start(checksums).await?;
        let store = open_uncached(&server.bucket, Span::seconds(60)).await?;
        store.put("packs/first", content(0, 100)).await?;
        for (n, fault) in [Fault::FlipByte, Fault::Discard, Fault::LoseReply].into_iter().enumerate() {
            server.inject(Method::PUT, fault);
            store.put(&format!("packs/{n}"), content(n, 5000)).await?;
            assert_eq!(
                server.objects()[&format!("some/prefix/packs/{n}")],
                content(n, 5000),
                "{checksums:?} {fault:?}"
            );
        }

        // The server's word saves the second request only where it is worth something.
        server.take_log();
        store.put("packs/last", content(0, 100)).await?;
        let methods: Vec<_> = server.take_log().into_iter().map(|request| request.method).collect();
        let expected = if checksums == Checksums::Checked { &[Method::PUT][..] } else { &[Method::PUT, Method::GET] };
        assert_eq!(methods, expected, "{checksums:?}");

        server.set_standing_fault(Some(Fault::FlipByte));
        let store = open_uncached(&server.bucket, Span::seconds(0)).await?;
        let spoilt = store.put("packs/spoilt", content(0, 100)).await;
        assert!(matches!(spoilt, Err(StoreError::Unavailable(_))), "{checksums:?}");
    }
    Ok(())
}

#[tokio::test]
async fn faults_that_pass_are_retried() -> Result<()> {
    let errors = [(500, "InternalError"), (503, "SlowDown"), (429, ""), (400, "RequestTimeout")];
    let faults = errors.map(|(status, code)| Fault::Error(status, code)).into_iter();
    let faults = faults.chain([Fault::Stall, Fault::LoseReply, Fault::StallBody, Fault::CutBody, Fault::IgnoreRange]);
    let survive = |fault| async move {
        let server = FakeS3::start(Checksums::Checked).await?;
        let store = open_uncached(&server.bucket, Span::seconds(8)).await?;
        let pack = content(0, 50_000);
        server.inject(Method::PUT, fault);
        store.put("packs/a", pack.clone()).await?;
        server.inject(Method::GET, fault);
        assert!(store.get("packs/a", 10..40_000).await? == pack[10..40_000], "{fault:?}");
        server.inject(Method::GET, fault);
        assert_eq!(store.list("packs", None).await?.len(), 1, "{fault:?}");
        server.inject(Method::DELETE, fault);
        store.delete("packs/a").await?;
        assert!(server.objects().is_empty(), "{fault:?}");
        assert_eq!(server.take_log().iter().filter(|request| request.fault.is_some()).count(), 4);
        anyhow::Ok(())
    };
    try_join_all(faults.map(survive)).await.map(drop)
}

#[tokio::test]
async fn an_outage_is_given_up_after_retry_for() -> Result<()> {
    let server = FakeS3::start(Checksums::Checked).await?;
    let store = open_uncached(&server.bucket, Span::seconds(1)).await?;
    server.set_standing_fault(Some(Fault::Error(503, "ServiceUnavailable")));
    let failure = Failure::from(store.put("packs/a", "x".into()).await.unwrap_err());
    assert_eq!(failure.reason, Reason::StoreUnavailable);
    assert!(failure.message.contains("503") && failure.message.contains("store.retry_for"), "{failure}");
    assert!((2..10).contains(&server.take_log().len()));

    server.set_standing_fault(Some(Fault::Stall));
    let message = store.fetch("packs/a").await.unwrap_err().to_string();
    assert!(message.contains("no answer within"), "{message}");
    Ok(())
}

#[tokio::test]
async fn what_cannot_heal_is_reported_at_once_with_a_remedy() -> Result<()> {
    let server = FakeS3::start(Checksums::Checked).await?;
    let store = open_uncached(&server.bucket, Span::seconds(20)).await?;
    for (status, code, reason, remedy) in [
        (403, "AccessDenied", Reason::StoreUnavailable, "credentials"),
        (404, "NoSuchBucket", Reason::StoreUnavailable, "create the bucket"),
        (301, "PermanentRedirect", Reason::StoreUnavailable, "store.region"),
        (403, "RequestTimeTooSkewed", Reason::StoreUnavailable, "clock"),
        (507, "XMinioStorageFull", Reason::StoreFull, "more room"),
    ] {
        server.set_standing_fault(Some(Fault::Error(status, code)));
        for error in [store.put("packs/a", "x".into()).await.unwrap_err(), store.fetch("packs/a").await.unwrap_err()] {
            let failure = Failure::from(error);
            assert_eq!(failure.reason, reason);
            assert!(failure.message.contains(code) && failure.message.contains(remedy), "{failure}");
        }
        assert!(server.take_log().len() <= 3, "{code} was retried");
    }
    Ok(())
}

#[tokio::test]
async fn the_cache_is_filled_by_puts_and_large_reads_only() -> Result<()> {
    let (server, data_dir) = (FakeS3::start(Checksums::Checked).await?, TempDir::new()?);
    let ranged = || server.take_log().iter().map(|request| request.is_ranged).collect::<Vec<_>>();
    let store = open_cached(&server.bucket, data_dir.path(), Size::mib(64)).await?;
    let pack = content(0, 4 * MIB);
    store.put("packs/a", pack.clone()).await?;
    server.take_log();
    assert_eq!(store.get("packs/a", 7..99).await?, pack[7..99]);
    assert_eq!(ranged(), [] as [bool; 0]);
    store.fetch("packs/a").await?;
    assert_eq!(ranged(), [false]);

    // A damaged copy is served until its reader says so.
    fs::write(&files(data_dir.path())[0], content(1, 4 * MIB))?;
    assert_ne!(store.get("packs/a", 7..99).await?, pack[7..99]);
    store.forget("packs/a").await;
    for _ in 0..2 {
        assert_eq!(store.get("packs/a", 7..99).await?, pack[7..99]);
    }
    assert_eq!(ranged(), [true, true]);

    fs::remove_dir_all(data_dir.path().join("cache"))?;
    let quarters = try_join_all((0..4).map(|n| store.get("packs/a", n << 20..(n + 1) << 20))).await?;
    assert!(quarters.concat() == pack);
    let reopened = open_cached(&server.bucket, data_dir.path(), Size::mib(64)).await?;
    assert_eq!(reopened.get("packs/a", 7..99).await?, pack[7..99]);
    assert_eq!(ranged(), [false]);

    let other = FakeS3::start(Checksums::Checked).await?;
    let other = open_cached(&other.bucket, data_dir.path(), Size::mib(64)).await?;
    assert!(matches!(other.get("packs/a", 7..99).await, Err(StoreError::Missing(_))));
    Ok(())
}

#[tokio::test]
async fn the_cache_stays_within_its_size_and_keeps_what_was_used_last() -> Result<()> {
    let (server, data_dir) = (FakeS3::start(Checksums::Checked).await?, TempDir::new()?);
    let used = || files(data_dir.path()).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>();
    let store = open_cached(&server.bucket, data_dir.path(), Size::mib(1)).await?;
    for n in 0..10 {
        store.put(&format!("packs/{n}"), content(n, 300 * KIB)).await?;
        store.get("packs/0", 0..1).await?;
    }
    store.put("packs/too-large", content(0, 2 * MIB)).await?;
    assert_eq!(used(), 900 << 10);
    assert!(server.take_log().iter().all(|request| request.method == Method::PUT));
    assert_eq!(store.get("packs/1", 0..10).await?, content(1, 10));
    assert_eq!(server.take_log().len(), 1);

    open_cached(&server.bucket, data_dir.path(), Size(400 << 10)).await?;
    assert_eq!(used(), 300 << 10);
    Ok(())
}

#[tokio::test]
async fn a_cache_on_a_full_disk_fails_nothing() -> Result<()> {
    let (server, disk) = (FakeS3::start(Checksums::Checked).await?, SmallDisk::mount(MIB).await?);
    let store = open_cached(&server.bucket, &disk.path, Size::mib(64)).await?;
    let pack = content(0, 2 * MIB);
    store.put("packs/a", pack.clone()).await?;
    assert!(store.get("packs/a", 0..2 << 20).await? == pack);
    assert_eq!(files(&disk.path), [] as [PathBuf; 0]);
    Ok(())
}
