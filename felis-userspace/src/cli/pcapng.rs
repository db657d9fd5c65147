//! Captured packets as pcapng, with felis's verdict as each one's comment.

use std::{collections::HashMap, io::Write};

use anyhow::Result;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};

use crate::{dataplane::xdp::SNAP_LENGTH, status::capture::Packet};

pub struct Pcapng<W: Write> {
    writer: PcapNgWriter<W>,
    /// Each interface's number in the file, by name.
    interfaces: HashMap<String, u32>,
}

impl<W: Write> Pcapng<W> {
    pub fn new(out: W) -> Result<Self> {
        let mut file = Self {
            writer: PcapNgWriter::new(out)?,
            interfaces: HashMap::new(),
        };
        // tcpdump refuses a file with no interface.
        file.interface("felis")?;
        file.writer.get_mut().flush()?;
        Ok(file)
    }

    fn interface(&mut self, name: &str) -> Result<u32> {
        if let Some(id) = self.interfaces.get(name) {
            return Ok(*id);
        }
        let id = self.interfaces.len().try_into()?;
        self.writer.write_pcapng_block(InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: SNAP_LENGTH.try_into()?,
            options: vec![InterfaceDescriptionOption::IfName(name.into())],
        })?;
        self.interfaces.insert(name.into(), id);
        Ok(id)
    }

    pub fn write(&mut self, packet: &Packet) -> Result<()> {
        let comment = format!("{}: {} {}", packet.vip, packet.verdict, packet.reason);
        let mut options = vec![EnhancedPacketOption::Common(CommonOption::Comment(
            comment.into(),
        ))];
        if packet.skipped > 0 {
            options.push(EnhancedPacketOption::DropCount(packet.skipped));
        }
        let block = EnhancedPacketBlock {
            interface_id: self.interface(&packet.interface)?,
            timestamp: packet.at.as_duration().try_into()?,
            original_len: packet.length,
            data: packet.frame.0.as_slice().into(),
            options,
        };
        self.writer.write_pcapng_block(block)?;
        Ok(self.writer.get_mut().flush()?)
    }
}
