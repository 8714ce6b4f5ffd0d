//! Turns results into replies.

use fuser::{
    FileHandle, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyWrite,
};

use crate::{BackingId, Call, Entry, Errno, Opened, Route, convert};

pub trait Answer: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! answers {
    ($($reply:ident)*) => {$(
        impl Answer for fuser::$reply {
            fn fail(self, errno: Errno) {
                self.error(fuser::Errno::from_i32(errno.raw_os_error()));
            }
        }
    )*};
}
answers!(ReplyAttr ReplyCreate ReplyData ReplyDirectory ReplyDirectoryPlus ReplyEmpty);
answers!(ReplyEntry ReplyIoctl ReplyLock ReplyLseek ReplyOpen ReplyStatfs ReplyWrite ReplyXattr);

pub fn send_ok(reply: ReplyEmpty, _: &Call, (): ()) {
    reply.ok();
}

pub fn send_entry(reply: ReplyEntry, _: &Call, entry: Entry) {
    reply.entry_with_ttls(&entry.attr_ttl, &entry.name_ttl, &convert::attr(&entry), Generation(0));
}

pub fn send_attr(reply: ReplyAttr, _: &Call, entry: Entry) {
    reply.attr(&entry.attr_ttl, &convert::attr(&entry));
}

pub fn send_data(reply: ReplyData, _: &Call, data: bytes::Bytes) {
    reply.data(&data);
}

pub fn send_written(reply: ReplyWrite, _: &Call, len: u32) {
    reply.written(len);
}

fn flags_of(opened: Opened) -> FopenFlags {
    let mut flags = match opened.route {
        Route::Direct => FopenFlags::FOPEN_DIRECT_IO,
        Route::PageCache { keeps_pages: true } => FopenFlags::FOPEN_KEEP_CACHE,
        Route::PageCache { keeps_pages: false } | Route::Passthrough(_) => FopenFlags::empty(),
    };
    flags.set(FopenFlags::FOPEN_NOFLUSH, !opened.reports_closes);
    flags
}

pub fn send_opened(reply: ReplyOpen, call: &Call, opened: Opened) {
    let (handle, flags) = (FileHandle(call.id), flags_of(opened));
    let Route::Passthrough(BackingId(id)) = opened.route else { return reply.opened(handle, flags) };
    // SAFETY: the file system keeps the id open until the inode's last release, and `into_raw` keeps fuser from
    // closing it.
    let backing = unsafe { reply.wrap_backing(id) };
    reply.opened_passthrough(handle, flags, &backing);
    backing.into_raw();
}

pub fn send_created(reply: ReplyCreate, call: &Call, (entry, opened): (Entry, Opened)) {
    let (attr, handle, flags) = (convert::attr(&entry), FileHandle(call.id), flags_of(opened));
    let Route::Passthrough(BackingId(id)) = opened.route else {
        return reply.created_with_ttls(
            &entry.attr_ttl,
            &entry.name_ttl,
            &attr,
            Generation(0),
            handle,
            flags,
        );
    };
    // SAFETY: as in `send_opened`.
    let backing = unsafe { reply.wrap_backing(id) };
    let ttl = entry.attr_ttl.min(entry.name_ttl);
    reply.created_passthrough(&ttl, &attr, Generation(0), handle, flags, &backing);
    backing.into_raw();
}
