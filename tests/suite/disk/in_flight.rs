//! A descriptor that has been sent to a socket and closed, so that no process shows it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

pub struct InFlight(UnixDatagram);

impl InFlight {
    pub fn send(descriptor: OwnedFd) -> io::Result<Self> {
        let ((sender, receiver), descriptors) = (UnixDatagram::pair()?, [descriptor.as_fd()]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        sendmsg(sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty())?;
        Ok(Self(receiver))
    }

    pub fn receive(self) -> io::Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else { unreachable!() };
        Ok(descriptors.next().unwrap())
    }
}
