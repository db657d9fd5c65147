//! Passing descriptors to another process.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg,
        sendmsg, socketpair,
    },
};

/// The kernel's `SCM_MAX_FD`.
const MAX_FDS_PER_MESSAGE: usize = 253;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FDS_PER_MESSAGE));

/// Sends descriptors, without waiting.
pub(super) fn send(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, flags)?;
    Ok(())
}

/// Receives descriptors, without waiting. `None` if the sender has gone and nothing is left.
pub(super) fn receive(socket: impl AsFd) -> io::Result<Option<Vec<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }

    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            descriptors.extend(more);
        }
    }
    Ok((received.bytes > 0).then_some(descriptors))
}

/// Returns whether the descriptor became readable before the deadline.
pub fn wait_until_readable(descriptor: BorrowedFd, deadline: Instant) -> bool {
    let ready = retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        poll(
            &mut [PollFd::new(&descriptor, PollFlags::IN)],
            left.as_ref(),
        )
    });
    ready.is_ok_and(|count| count > 0)
}

fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Descriptors that wait in the kernel for whichever process asks first.
///
/// Asking is one system call, so both processes always agree on who has them. Once one has, the
/// other's handle holds nothing, even if that process hangs for ever.
pub struct FdTransfer(OwnedFd);

impl FdTransfer {
    pub fn offer(descriptors: &[BorrowedFd]) -> io::Result<Self> {
        // The descriptors may take several messages, so the one message holds a socket that holds
        // those.
        let (inner_sender, inner) = pair()?;
        for some in descriptors.chunks(MAX_FDS_PER_MESSAGE) {
            send(&inner_sender, some)?;
        }
        let (sender, transfer) = pair()?;
        send(sender, &[inner.as_fd()])?;
        Ok(Self(transfer))
    }

    /// Takes the descriptors back. Returns whether they were still there.
    pub fn revoke(self) -> bool {
        !matches!(receive(self.0), Ok(None))
    }

    /// Takes the descriptors. `None` if they have been revoked.
    pub fn claim(self) -> io::Result<Option<Vec<OwnedFd>>> {
        let Some(inner) = receive(self.0)?.and_then(|mut only| only.pop()) else {
            return Ok(None);
        };
        let mut descriptors = Vec::new();
        while let Some(some) = receive(&inner)? {
            descriptors.extend(some);
        }
        Ok(Some(descriptors))
    }
}

impl From<OwnedFd> for FdTransfer {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for FdTransfer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails unless this process can have that many more descriptors. Growing the table takes a process
/// with threads tens of milliseconds, so this is for before they are needed in a hurry.
pub fn make_room(count: usize) -> io::Result<()> {
    let first = pair()?.0;
    let copies: Vec<_> = (0..count)
        .map(|_| first.try_clone())
        .collect::<Result<_, _>>()?;
    drop(copies);
    Ok(())
}

#[test]
fn first_to_ask_gets_the_descriptors() {
    let (end, _other) = pair().unwrap();
    let offer = || {
        let ours = FdTransfer::offer(&[end.as_fd(); 300]).unwrap();
        let theirs = FdTransfer(ours.0.try_clone().unwrap());
        (ours, theirs)
    };

    let (ours, theirs) = offer();
    assert_eq!(theirs.claim().unwrap().unwrap().len(), 300);
    assert!(!ours.revoke());

    let (ours, theirs) = offer();
    assert!(ours.revoke());
    assert!(theirs.claim().unwrap().is_none());
}
