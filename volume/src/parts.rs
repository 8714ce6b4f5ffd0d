//! Builds the parts that the file system, the prefetcher and the commands share. Each of those takes what it uses.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};

use foreread_fuse_shim::Kernel;
use foreread_shared_cache::SharedCache;

use crate::Inheritance;
use crate::clock::Clock;
use crate::coherence::{Coherence, Mirrors, Pages, Renames, Sweep};
use crate::config::Config;
use crate::counters::Counters;
use crate::events::Events;
use crate::fetch::{AccessTimes, Files, Keeper, KeptOpen, Planned, Prefetch, Ranges, Rows};
use crate::gates::Gates;
use crate::handles::{Descriptors, FdStore, Handles, Locks};
use crate::locator::Locator;
use crate::metadata::{Frozen, FrozenSource, FrozenView, Live, Metadata, Watcher};
use crate::namespace::{Effects, Namespace, Table};
use crate::notices::Notices;
use crate::source::{Client, Posix, Source};
use crate::start_up::StartUp;
use crate::store::{Directory, Index, Store};

pub struct Parts {
    pub clock: Clock,
    pub counters: Arc<Counters>,
    pub events: Arc<Events>,
    pub kernel: Arc<Kernel>,
    pub posix: Arc<Posix>,
    pub client: Arc<Client>,
    pub gates: Arc<Gates>,
    pub store: Arc<Store>,
    pub handles: Arc<Handles>,
    pub notices: Arc<Notices>,
    pub names: Arc<Namespace>,
    pub locator: Arc<Locator>,
    pub watcher: Arc<Watcher>,
    pub metadata: Arc<dyn Metadata>,
    pub fd_store: Arc<FdStore>,
    pub descriptors: Arc<Descriptors>,
    pub locks: Arc<Locks>,
    pub rows: Arc<Rows>,
    pub files: Arc<Files>,
    pub keeper: Arc<Keeper>,
    pub ranges: Arc<Ranges>,
    pub planned: Arc<Planned>,
    pub kept_open: Arc<KeptOpen>,
    pub prefetch: Arc<Prefetch>,
    pub access_times: Arc<AccessTimes>,
    pub pages: Arc<Pages>,
    pub coherence: Arc<Coherence>,
    pub renames: Arc<Renames>,
    pub sweep: Arc<Sweep>,
    pub start_up: Arc<StartUp>,
}

fn frozen_view(config: &Config, inherited: &Inheritance) -> anyhow::Result<Option<Arc<FrozenView>>> {
    match (&config.frozen, &inherited.frozen) {
        (None, _) => Ok(None),
        (_, Some(memory)) => {
            Ok(Some(Arc::new(FrozenView::new(foreread_frozen::map(memory)?, &config.source))))
        }
        (_, None) => {
            anyhow::bail!("the server was not handed the frozen view; raise the limit on open files")
        }
    }
}

fn observer(
    store: Arc<Store>,
    notices: Arc<Notices>,
    trims: SyncSender<()>,
) -> impl Fn(Effects) + Send + Sync {
    move |effects| {
        effects.removed.into_iter().for_each(|id| store.forget(id));
        effects.stale_attrs.into_iter().for_each(|ino| notices.forget_attrs(ino));
        notices.forget_names_soon(effects.stale_names);
        if effects.wants_trim {
            let _ = trims.try_send(());
        }
    }
}

impl Parts {
    /// `source` is `posix`, unless a test stands in between. The receiver gets a message when a trim is due.
    pub fn new(
        config: &Config,
        kernel: Arc<Kernel>,
        (posix, source): (Arc<Posix>, Arc<dyn Source>),
        index: Index,
        inherited: Inheritance,
    ) -> anyhow::Result<(Parts, Receiver<()>)> {
        let clock = Clock::new(config.metadata_ttl);
        let counters = Arc::new(Counters::default());
        let events = Arc::new(Events::new(clock, config.trace.is_some()));
        let gates = Arc::new(Gates::default());
        let view = frozen_view(config, &inherited)?;
        let source = match &view {
            Some(view) => Arc::new(FrozenSource::new(source, view.clone())),
            None => source,
        };
        let client = Arc::new(Client::new(source, config, counters.clone()));

        let directory =
            Directory::new(&config.cache_dir, config.cache_size, config.min_free, index, counters.clone());
        let start_shared = |settings| SharedCache::start(settings, posix.identity(), counters.shared.clone());
        let shared = config.shared_cache.as_ref().map(start_shared).transpose()?;
        let store = Arc::new(Store::new(directory, config.memory, shared, events.clone()));
        let handles = Arc::new(Handles::new(inherited.handle_journal)?);
        let notices = Arc::new(Notices::new(kernel.clone(), handles.clone()));

        let (trims, due_trims) = std::sync::mpsc::sync_channel(1);
        let table = Table::new(inherited.name_journal, config, clock, events.clone())?;
        let names = Arc::new(Namespace::new(table, observer(store.clone(), notices.clone(), trims)));
        let locator = Arc::new(Locator::new(names.clone(), client.clone(), gates.clone()));
        let watcher = Arc::new(Watcher::new(names.clone(), locator.clone(), posix.clone()));
        let live = Live::new(names.clone(), client.clone(), locator.clone(), watcher.clone(), clock);
        let metadata: Arc<dyn Metadata> = match view {
            Some(view) => Arc::new(Frozen::new(view, live)),
            None => Arc::new(live),
        };

        let fd_store = Arc::new(FdStore::new(inherited.fd_store));
        let descriptors = Arc::new(Descriptors::new(
            names.clone(),
            locator.clone(),
            client.clone(),
            gates.clone(),
            fd_store.clone(),
        ));
        let locks = Arc::new(Locks::new(fd_store.clone(), gates.clone()));

        let rows = Arc::new(Rows::new(names.clone(), metadata.clone(), client.clone(), store.clone()));
        let files = Arc::new(Files::new(
            names.clone(),
            metadata.clone(),
            client.clone(),
            store.clone(),
            rows.clone(),
            handles.clone(),
            clock,
        ));
        let keeper =
            Arc::new(Keeper::new(names.clone(), client.clone(), store.clone(), rows.clone(), events.clone()));
        let ranges = Arc::new(Ranges::new(
            client.clone(),
            store.clone(),
            rows.clone(),
            keeper.clone(),
            events.clone(),
            clock,
        ));
        let planned = Arc::new(Planned::new(names.clone(), metadata.clone(), client.clone()));
        let kept_open = Arc::new(KeptOpen::new(store.clone()));
        let prefetch = Arc::new(Prefetch::new(
            store.clone(),
            files.clone(),
            ranges.clone(),
            planned.clone(),
            kept_open.clone(),
        ));
        let access_times = Arc::new(AccessTimes::new(names.clone(), locator.clone(), client.clone(), clock));

        let mirrors = Arc::new(Mirrors::new(
            client.clone(),
            locator.clone(),
            store.clone(),
            handles.clone(),
            descriptors.clone(),
        ));
        let pages = Arc::new(Pages::new(kernel.clone(), handles.clone()));
        let coherence = Arc::new(Coherence {
            names: names.clone(),
            metadata: metadata.clone(),
            client: client.clone(),
            store: store.clone(),
            handles: handles.clone(),
            descriptors: descriptors.clone(),
            notices: notices.clone(),
            mirrors: mirrors.clone(),
            pages: pages.clone(),
        });
        let renames = Arc::new(Renames {
            client: client.clone(),
            store: store.clone(),
            rows: rows.clone(),
            handles: handles.clone(),
            descriptors: descriptors.clone(),
            gates: gates.clone(),
            kept_open: kept_open.clone(),
            mirrors: mirrors.clone(),
        });
        let sweep =
            Arc::new(Sweep::new(coherence.clone(), handles.clone(), mirrors.clone(), access_times.clone()));
        let start_up = Arc::new(StartUp::new(
            names.clone(),
            metadata.clone(),
            store.clone(),
            files.clone(),
            kept_open.clone(),
            clock,
        ));
        let parts = Parts {
            clock,
            counters,
            events,
            kernel,
            posix,
            client,
            gates,
            store,
            handles,
            notices,
            names,
            locator,
            watcher,
            metadata,
            fd_store,
            descriptors,
            locks,
            rows,
            files,
            keeper,
            ranges,
            planned,
            kept_open,
            prefetch,
            access_times,
            pages,
            coherence,
            renames,
            sweep,
            start_up,
        };
        Ok((parts, due_trims))
    }
}
